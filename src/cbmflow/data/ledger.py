"""The ledger: every image ever seen, with the split that it stays in."""

import base64
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import ijson
from pydantic_core import to_json

from cbmflow.errors import UserError, check_format
from cbmflow.matrices import spans

FORMAT = 1


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    split: str
    group: str
    signature: bytes


@dataclass(frozen=True)
class Ledger:
    entries: dict[str, LedgerEntry] = field(default_factory=dict)
    """By content hash. Removed images stay, so that one which comes back returns to its split."""
    paths: dict[str, str] = field(default_factory=dict)
    """The content hash last seen under each path."""

    @classmethod
    def read(cls, path: Path) -> "Ledger":
        """An empty one, if there is no such file."""
        if not path.exists():
            return cls()
        with _refusing_damage():
            entries = {sys.intern(sha256): _as_entry(fields) for sha256, fields in _members(path, "images")}
            paths = {name: sys.intern(sha256) for name, sha256 in _members(path, "paths")}
        return cls(entries, paths)

    def pieces(self) -> Iterator[bytes]:
        """Of its file, which takes 800 bytes an image."""
        yield b'{\n "format": %d,\n "images": ' % FORMAT
        yield from _object_in_pieces(self.entries, _as_fields)
        yield b',\n "paths": '
        yield from _object_in_pieces(self.paths, str)
        yield b"\n}\n"


def recorded_signatures(path: Path, hashes: Container[str]) -> dict[str, bytes]:
    """Those that the ledger at `path` has."""
    with _refusing_damage():
        members = _members(path, "images") if path.exists() else ()
        return {sha256: _as_entry(fields).signature for sha256, fields in members if sha256 in hashes}


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (ijson.JSONError, ValueError, KeyError, TypeError):
        raise UserError("ledger.json is damaged. Delete it, and the last recorded one is restored.") from None


def _members(path: Path, part: str) -> Iterator[tuple[str, Any]]:
    """One at a time, as the text would take as much memory again. No part is ever empty."""
    with path.open("rb") as file:
        start = file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)
        check_format(_first(ijson.items(file, "format")), FORMAT, "ledger.json")
        file.seek(start)
        yield _first(members := ijson.kvitems(file, part))
        yield from members


def _first(values: Iterator[Any]) -> Any:
    (value,) = islice(values, 1)
    return value


def _as_entry(fields: dict[str, Any]) -> LedgerEntry:
    return LedgerEntry(sys.intern(fields["split"]), fields["group"], base64.b64decode(fields["signature"]))


def _as_fields(entry: LedgerEntry) -> dict[str, str]:
    return {"split": entry.split, "group": entry.group, "signature": base64.b64encode(entry.signature).decode()}


def _object_in_pieces(members: Mapping[str, Any], as_json: Callable[[Any], Any]) -> Iterator[bytes]:
    """Sorted, and indented as a value at the top level."""
    keys = sorted(members)
    yield b"{"
    for some in spans(len(keys)):
        nested = to_json([{key: as_json(members[key]) for key in keys[some]}], indent=1)
        yield b"," if some.start else b""
        yield nested.removeprefix(b"[\n {").removesuffix(b"\n }\n]")
    yield b"\n }" if keys else b"}"
