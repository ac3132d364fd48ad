"""The ledger: every image ever seen, with the split that it stays in."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path

from cbmflow.errors import UserError, check_format
from cbmflow.files import json_bytes

FORMAT = 1


@dataclass(frozen=True)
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
        return cls.from_bytes(path.read_bytes()) if path.exists() else cls()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Ledger":
        try:
            document = json.loads(data)
            check_format(document["format"], FORMAT, "ledger.json")
            entries = {
                sha: LedgerEntry(entry["split"], entry["group"], base64.b64decode(entry["signature"]))
                for sha, entry in document["images"].items()
            }
            return cls(entries, document["paths"])
        except (ValueError, KeyError, TypeError):
            raise UserError("ledger.json is damaged. Delete it, and the last recorded one is restored.") from None

    def to_bytes(self) -> bytes:
        images = {
            sha: {"split": entry.split, "group": entry.group, "signature": base64.b64encode(entry.signature).decode()}
            for sha, entry in sorted(self.entries.items())
        }
        return json_bytes({"format": FORMAT, "images": images, "paths": dict(sorted(self.paths.items()))})
