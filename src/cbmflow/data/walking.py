"""The files in a folder, without hidden ones and system clutter."""

import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from cbmflow.errors import UserError

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".heic", ".heif", ".hif", ".ppm", ".pgm"),
}
DICOM_SUFFIXES = {".dcm", ".dicom"}
DOCUMENT_SUFFIXES = {
    *(".txt", ".md", ".rst", ".html", ".log", ".csv", ".tsv", ".xlsx", ".xls", ".docx", ".lst", ".ini", ".cfg"),
    *(".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".mat", ".parquet", ".py", ".ipynb", ".m", ".sh"),
}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _entries(folder: Path, strict: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted((entry for entry in found if not is_clutter(entry.name)), key=attrgetter("name"))
    except OSError as error:
        if not strict:
            return []
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def children(folder: Path, strict: bool = True) -> list[Path]:
    """Unless `strict`, a folder that cannot be listed is empty."""
    return [folder / entry.name for entry in _entries(folder, strict)]


def is_empty(folder: Path) -> bool:
    return not _entries(folder, strict=True)


def walk(folder: Path, above: frozenset[Path] = frozenset(), strict: bool = True) -> Iterator[Path]:
    """Every file under `folder`, in order, without hidden files and system clutter. Links are followed, loops not."""
    if folder.resolve() in above:
        return
    for entry in _entries(folder, strict):
        child = folder / entry.name
        if entry.is_file(follow_symlinks=False):  # known without asking the disk
            yield child
        elif child.is_dir():
            yield from walk(child, above | {folder.resolve()}, strict)
        elif child.is_file() or not child.exists():  # a broken link is reported as unreadable
            yield child
