"""Digests, and writes that a crash cannot leave half done."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import to_json, to_jsonable_python

PARTIAL = ".cbmflow-partial"
"""Ends the name of a file or folder that is still being written."""


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """Hash JSON-like values, dataclasses and pydantic models by content. The order of a mapping's keys is ignored."""
    return sha256(json.dumps(to_jsonable_python(values), sort_keys=True).encode())


def json_bytes(value: Any) -> bytes:
    return (json.dumps(to_jsonable_python(value), indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode()


def long_json_bytes(value: Any) -> bytes:
    """A quicker and leaner `json_bytes`, for a list of images. It spells some floats in another way."""
    return to_json(value, indent=1) + b"\n"


def digest_of_many(values: Iterable[Any]) -> str:
    """For more values than should be held at once."""
    total, values = hashlib.sha256(), iter(values)
    while some := list(islice(values, 4096)):
        total.update(json.dumps(some).encode())
    return total.hexdigest()


def as_json(value: Any) -> Any:
    """As it would be read back from a file."""
    return to_jsonable_python(value)


def write(path: Path, data: bytes, private: bool = False) -> None:
    """Make `path` hold `data`, atomically. A file that already does is left untouched.

    A `private` file can at no moment be read by another user.
    """
    if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
        return
    with replacing(path) as partial:
        if private:
            partial.touch(0o600)
        partial.write_bytes(data)


def write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    """`write`, for contents that are too large to hold."""
    with replacing(path) as partial:
        with partial.open("wb") as file:
            file.writelines(pieces)
        if path.is_file() and file_sha256(path) == file_sha256(partial):
            shutil.copystat(path, partial)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def stamp(path: str | Path) -> str:
    try:
        stat = os.stat(path)  # noqa: PTH116 - making a Path of each costs more than the call
    except FileNotFoundError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns}"


def names_in(root: Path) -> list[str]:
    start = len(str(root)) + 1
    return sorted(f"{folder}/{name}"[start:] for folder, _, names in os.walk(root) for name in names)


def tree_stamp(root: Path) -> str:
    """Changes when a file is added, removed or written to."""
    total = hashlib.sha256()
    for name in names_in(root):
        total.update(os.fsencode(f"{name}\0{stamp(f'{root}/{name}')}\0"))
    return total.hexdigest()


def remove(path: Path) -> None:
    """A file or a folder, if it is there. A link is removed, never followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
