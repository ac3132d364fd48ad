"""The ledger: every image ever seen, with the split that it stays in."""

import base64
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
        try:
            document = json.loads(path.read_text("utf-8-sig"), object_hook=_as_entry)
            check_format(document["format"], FORMAT, "ledger.json")
            if not all(isinstance(entry, LedgerEntry) for entry in document["images"].values()):
                raise ValueError
            return cls(document["images"], document["paths"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError("ledger.json is damaged. Delete it, and the last recorded one is restored.") from None

    def pieces(self) -> Iterator[bytes]:
        """Of its file, which takes 800 bytes an image."""
        yield b'{\n "format": %d,\n "images": ' % FORMAT
        yield from _object_in_pieces(self.entries, _as_fields)
        yield b',\n "paths": '
        yield from _object_in_pieces(self.paths, str)
        yield b"\n}\n"


def _as_entry(fields: dict[str, Any]) -> Any:
    """Each is converted as it is read, so that the parsed text is never held as a whole."""
    if fields.keys() != {"split", "group", "signature"}:
        return fields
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
