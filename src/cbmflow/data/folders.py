"""Find the images in class folders, with or without train, val and test above them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cbmflow.errors import UserError
from cbmflow.files import digest

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".ppm"}
_LAYOUT = "Put each class's images in a folder named after the class, as in photos/daisy/1.jpg."


@dataclass(frozen=True)
class Found:
    file: Path
    path: str
    """Relative to the data folder, for display."""
    label: str
    split: str | None
    """The split that the user put it in."""


class Listing:
    """The files in a data folder. `key` changes when any of them is added, removed, moved or written to."""

    def __init__(self, root: Path, files: list[Found], stray: list[str], class_folders: list[str]) -> None:
        self.files = files
        self.stray = stray
        self.classes = sorted({found.label for found in files})
        self.empty = [name for name in class_folders if name not in self.classes]
        self.key = digest([(found.path, _stamp(found.file)) for found in files], stray, printable(str(root)))


def _stamp(file: Path) -> tuple[int, ...]:
    # Tools that preserve the size and the modification time still cannot set the change time.
    try:
        stat = file.stat()
    except OSError:
        return ()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def printable(name: str) -> str:
    """A file name as valid, composed Unicode."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in _CLUTTER)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file under `folder`, in order, without hidden files and system clutter. Links are followed, loops not."""
    if folder.resolve() in above:
        return
    for child in _children(folder):
        if child.is_dir():
            yield from walk(child, above | {folder.resolve()})
        elif child.is_file() or not child.exists():  # a broken link is reported as unreadable
            yield child


def scan(root: Path) -> Listing:
    """List a data folder without reading any file, and refuse one that cannot be trained on."""
    if not root.is_dir():
        problem = "is a file, not a folder. Unpack it if it is an archive" if root.exists() else "does not exist"
        raise UserError(f"The data folder {root} {problem}. Give the folder that holds one folder per class.")
    folders = [child for child in _children(root) if child.is_dir()]
    given = {folder.name: _SPLIT_NAMES[folder.name.lower()] for folder in folders if _is_split(folder)}
    if not any(_holds_folders(root / name) for name in given):
        given = {}  # "train" holding only photos is a class: trains
    elif others := [folder.name for folder in folders if folder.name not in given and any(walk(folder))]:
        raise UserError(
            f"{root} mixes split folders ({', '.join(given)}) with '{others[0]}'. Rename '{others[0]}' to val or test "
            "if it is a split, or move it out of the data. If they are all classes, rename those named like splits."
        )
    elif "train" not in given.values():
        raise UserError(f"{root} has {' and '.join(given)} but no train folder. Add one, with a folder per class.")

    files, stray = [], []
    for file in walk(root):
        parts = file.relative_to(root).parts
        inner = parts[1:] if given else parts
        path = printable("/".join(parts))
        if len(inner) > 1:
            files.append(Found(file, path, printable(inner[0]), given.get(parts[0])))
        elif file.suffix.lower() in _IMAGE_SUFFIXES:
            stray.append(path)
    listing = Listing(root, files, stray, [] if given else [printable(folder.name) for folder in folders])
    _check_classes(root, listing)
    return listing


def _is_split(folder: Path) -> bool:
    return folder.name.lower() in _SPLIT_NAMES


def _holds_folders(folder: Path) -> bool:
    return any(child.is_dir() for child in _children(folder))


def _check_classes(root: Path, listing: Listing) -> None:
    if all(label.lower() in _SPLIT_NAMES for label in listing.classes):
        raise UserError(f"Found no class folders with images in {root}. {_LAYOUT}")
    if len(listing.classes) == 1:
        (only,) = listing.classes
        inner = root / only
        fix = f"If its subfolders are the classes, give {inner}." if inner.is_dir() and _holds_folders(inner) else ""
        raise UserError(f"Found one class, '{only}', in {root}; a classifier needs at least two. {fix or _LAYOUT}")
    counts = Counter(found.label for found in listing.files)
    for label in listing.classes:
        if counts[label] < len(SPLITS):
            raise UserError(
                f"Class '{label}' is too small to split: it has {counts[label]} file(s), and train, val and test "
                "each need an image. Add images to it, or move its folder out of the data."
            )
