"""Versions of the snapshot in DVC's cache, a few files at a time. DVC's own commands take 8 kB of memory for each.

A version is a JSON list of each file's `md5` and `relpath`, and is named by the MD5 of that list. `cache` is DVC's.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import numpy as np

from cbmflow import files
from cbmflow.errors import CbmflowError
from cbmflow.matrices import spans

_FILES_AT_ONCE = 4096
_IMAGES = "images/"
_md5 = partial(hashlib.md5, usedforsecurity=False)


class FolderVersion(NamedTuple):
    md5: str
    size: int
    files: int


def knows(cache: Any, version: str) -> bool:
    """Whether the cache has the list of a folder's files."""
    return version.endswith(".dir") and cache.exists(version)


def contents(cache: Any, version: str) -> Iterator[tuple[str, str]]:
    """The path and hash of each file. There are none if the cache does not know the version."""
    if not knows(cache, version):
        return
    with (path := Path(cache.oid_to_path(version))).open("rb") as file:
        try:
            yield from ((entry["relpath"], entry["md5"]) for entry in ijson.items(file, "item"))
        except (ijson.JSONError, KeyError, TypeError):
            raise CbmflowError(f"{path} is damaged. Delete it, and fetch it again with: dvc fetch") from None


def holds(cache: Any, md5: str) -> bool:
    """DVC trusts a read-only file. It hashes any other, and removes it if it is damaged."""
    with suppress(OSError):
        return cache.is_protected(cache.oid_to_path(md5)) or bool(cache.oids_exist([md5]))
    return False


def holds_all(cache: Any, version: str) -> bool:
    """Of a file or a folder."""
    return holds(cache, version) and all(holds(cache, md5) for _, md5 in contents(cache, version))


def record(cache: Any, folder: Path, earlier: str, is_ignored: Callable[[str], bool]) -> FolderVersion:
    """An image is not read again if the version `earlier` has it, and nothing has written to it since."""
    known, since = CachedFiles(cache, ""), 0
    with suppress(CbmflowError, OSError):
        known, since = CachedFiles(cache, earlier), Path(cache.oid_to_path(earlier)).stat().st_mtime_ns
    names = [name for name in files.names_in(folder) if name.startswith(_IMAGES) or not is_ignored(f"{folder}/{name}")]
    size = 0
    with tempfile.NamedTemporaryFile() as listing:
        listing.write(b"[")
        for some in spans(len(names), _FILES_AT_ONCE):
            entries, new = [], {}
            for name in names[some]:
                stat = os.stat(path := f"{folder}/{name}")  # noqa: PTH116
                is_as_it_was = name.startswith(_IMAGES) and stat.st_ctime_ns < since
                md5 = known.md5(name.rpartition("/")[2]) if is_as_it_was else None
                if not md5 or not holds(cache, md5):
                    new[md5 := _file_md5(path)] = path
                entries.append({"md5": md5, "relpath": name})
                size += stat.st_size
            _add(cache, new)
            listing.write(b", " if some.start else b"")
            listing.write(json.dumps(entries)[1:-1].encode())
        listing.write(b"]")
        listing.flush()
        _add(cache, {(version := f"{_file_md5(listing.name)}.dir"): listing.name})
    return FolderVersion(version, size, len(names))


def _file_md5(path: str) -> str:
    with open(path, "rb") as file:  # noqa: PTH123
        return hashlib.file_digest(file, _md5).hexdigest()


def _add(cache: Any, paths: dict[str, str]) -> None:
    """`paths` are by hash. As with DVC's own commit, the caller must check that they have arrived."""
    if new := {md5: path for md5, path in paths.items() if not holds(cache, md5)}:
        with suppress(OSError):
            cache.add(list(new.values()), cache.fs, list(new), check_exists=False)


class CachedFiles(Mapping[str, Path]):
    """Where the cache would keep each file of a version, by the file's name without its folders."""

    def __init__(self, cache: Any, version: str) -> None:
        self._place = cache.oid_to_path
        pairs = ((os.fsencode(name.rpartition("/")[2]), md5) for name, md5 in contents(cache, version))
        table = np.fromiter(pairs, [("name", "S64"), ("md5", "S32")])
        order = table["name"].argsort(kind="stable")
        self._names, self._hashes = table["name"][order], table["md5"][order]

    def md5(self, name: str) -> str | None:
        place = self._names.searchsorted(wanted := os.fsencode(name))
        return self._hashes[place].decode() if place < len(self) and self._names[place] == wanted else None

    def __getitem__(self, name: str) -> Path:
        if not (md5 := self.md5(name)):
            raise KeyError(name)
        return Path(self._place(md5))

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self._names)

    def __len__(self) -> int:
        return len(self._names)

    def are_there(self) -> bool:
        return all(os.path.exists(self._place(md5.decode())) for md5 in self._hashes)  # noqa: PTH110
