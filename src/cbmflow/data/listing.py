"""What a data source holds, found without reading any image."""

import os
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cbmflow.errors import UserError
from cbmflow.files import digest

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


@dataclass(frozen=True)
class Found:
    file: Path
    path: str
    """Relative to the data folder, for display."""
    label: str
    split: str | None
    """The split that the user put it in."""
    cell: tuple[str, int] | None = None
    """Its column and row, if `file` is a Parquet file."""


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int
    """Tools that preserve the size and the modification time still cannot set this."""
    inode: int


class Listing:
    """`key` changes when any of the files is added, removed, moved or written to."""

    def __init__(self, root: Path, files: list[Found], stray: dict[str, str], class_folders: list[str]) -> None:
        self.files = files
        self.stray = stray
        """The reason for each path that is left out."""
        self.classes = sorted({found.label for found in files})
        self.empty = [name for name in class_folders if name not in self.classes]
        self.stamps = {file: _stamp(file) for file in {found.file for found in files}}
        self.key = digest([(found.path, self.stamps[found.file]) for found in files], stray, printable(str(root)))

    def check_sizes(self) -> None:
        counts = Counter(found.label for found in self.files)
        for label in self.classes:
            if counts[label] < len(SPLITS):
                raise UserError(
                    f"Class '{label}' is too small to split: it has {counts[label]} file(s), and train, val and test "
                    "each need an image. Add images to it, or move its folder out of the data."
                )


def _stamp(file: Path) -> Stamp | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def printable(name: str) -> str:
    """A file name as valid, composed Unicode."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
