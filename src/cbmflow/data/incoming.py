"""Find new images for a trained model, with their labels if they have any."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cbmflow.data.folders import IMAGE_SUFFIXES, walk
from cbmflow.data.listing import SPLIT_NAMES, Found, Listing, printable
from cbmflow.data.sources import tables_in
from cbmflow.errors import UserError


def list_incoming(root: Path, label_column: str | None) -> Listing:
    """An image, any folder, or Parquet. A label is as yet just the folders above the image, or its row's class."""
    if not root.exists():
        raise UserError(f"{root} does not exist. Give a folder of images, with or without a folder for each class.")
    if tables := tables_in(root):
        from cbmflow.data.parquet import any_rows

        files = any_rows(tables, label_column)
    else:
        files = list(_in_folders(root)) if root.is_dir() else [Found(root, printable(root.name), "", None)]
    if not files:
        raise UserError(f"Found no image in {root}. Give a folder of images, with or without a folder for each class.")
    return Listing(root, files, {}, [])


def _in_folders(root: Path) -> Iterator[Found]:
    files = [file for file in walk(root) if file.parent != root or file.suffix.lower() in IMAGE_SUFFIXES]
    folders = [file.parent.relative_to(root).parts for file in files]
    split = any(len(parts) > 1 for parts in folders) and all(
        parts[0].lower() in SPLIT_NAMES for parts in folders if parts
    )
    for file, parts in zip(files, folders, strict=True):
        yield Found(file, printable(file.relative_to(root).as_posix()), printable("/".join(parts[split:])), None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def with_classes(listing: Listing, classes: Sequence[str]) -> tuple[list[Found], dict[str, int]]:
    """Each image with the class that it names, or none; and how many lie under each name that is no class."""
    alike = Counter(map(_plain, classes))
    exact, loose = set(classes), {_plain(label): label for label in classes if alike[_plain(label)] == 1}
    files, unknown = [], Counter[str]()
    for found in listing.files:
        names = [found.label] if found.cell else found.label.split("/")
        label = next(filter(None, (name if name in exact else loose.get(_plain(name)) for name in names)), "")
        if found.label and not label:
            unknown[names[0]] += 1
        files.append(replace(found, label=label))
    return files, dict(unknown.most_common())
