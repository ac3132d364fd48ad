"""Find the images in class folders, with or without train, val and test above them."""

from collections.abc import Iterator
from pathlib import Path

from cbmflow.data.listing import SPLIT_NAMES, Found, Listing, printable
from cbmflow.errors import UserError

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".heic", ".heif", ".hif", ".ppm", ".pgm"),
}
_LAYOUT = "Put each class's images in a folder named after the class, as in photos/daisy/1.jpg."


class NoClasses(UserError):
    """The folders do not tell two classes apart."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file under `folder`, in order, without hidden files and system clutter. Links are followed, loops not."""
    if folder.resolve() in above:
        return
    for child in children(folder):
        if child.is_dir():
            yield from walk(child, above | {folder.resolve()})
        elif child.is_file() or not child.exists():  # a broken link is reported as unreadable
            yield child


def scan(root: Path) -> Listing:
    """List a data folder without reading any file, and refuse one whose layout is unclear."""
    if not root.is_dir():
        problem = "is no folder, table, archive or Parquet file" if root.exists() else "does not exist"
        raise UserError(
            f"{root} {problem}. Give a folder of class folders, a table of paths and labels, or an archive."
        )
    folders = [child for child in children(root) if child.is_dir()]
    given = {folder.name: SPLIT_NAMES[folder.name.lower()] for folder in folders if _is_split(folder)}
    if not any(_holds_folders(root / name) for name in given):
        given = {}  # "train" holding only photos is a class: trains
    elif others := [folder.name for folder in folders if folder.name not in given and any(walk(folder))]:
        raise UserError(
            f"{root} mixes split folders ({', '.join(given)}) with '{others[0]}'. Rename '{others[0]}' to val or test "
            "if it is a split, or move it out of the data. If they are all classes, rename those named like splits."
        )
    elif "train" not in given.values():
        raise UserError(f"{root} has {' and '.join(given)} but no train folder. Add one, with a folder per class.")

    files, stray = [], {}
    for file in walk(root):
        parts = file.relative_to(root).parts
        inner = parts[1:] if given else parts
        path = printable("/".join(parts))
        if len(inner) > 1:
            files.append(Found(file, path, printable(inner[0]), given.get(parts[0])))
        elif file.suffix.lower() in IMAGE_SUFFIXES:
            stray[path] = "not in a class folder"
    listing = Listing(root, files, stray, [] if given else [printable(folder.name) for folder in folders])
    _check_classes(root, listing)
    return listing


def _is_split(folder: Path) -> bool:
    return folder.name.lower() in SPLIT_NAMES


def _holds_folders(folder: Path) -> bool:
    return any(child.is_dir() for child in children(folder))


def _check_classes(root: Path, listing: Listing) -> None:
    if all(label.lower() in SPLIT_NAMES for label in listing.classes):
        raise NoClasses(f"Found no class folders with images in {root}. {_LAYOUT}")
    if len(listing.classes) == 1:
        (only,) = listing.classes
        inner = root / only
        fix = f"If its subfolders are the classes, give {inner}." if inner.is_dir() and _holds_folders(inner) else ""
        raise NoClasses(f"Found one class, '{only}', in {root}; a classifier needs at least two. {fix or _LAYOUT}")
