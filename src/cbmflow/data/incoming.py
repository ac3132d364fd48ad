"""Find new images for a trained model, with their labels if they have any."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cbmflow.data import table
from cbmflow.data.columns import Table, read_table
from cbmflow.data.folders import IMAGE_SUFFIXES, walk
from cbmflow.data.listing import SPLIT_NAMES, Found, Listing, matcher, namer, printable
from cbmflow.data.lookup import Lookup
from cbmflow.data.sheets import is_table
from cbmflow.data.sources import parquet_in, table_in
from cbmflow.errors import UserError
from cbmflow.params import DataParams

_GIVE = "Give a folder of images, with or without a folder for each class."


def list_incoming(root: Path, params: DataParams, within: Path | None = None) -> Listing:
    """An image, any folder, a table or Parquet. A label is as yet just the folders above the image, or its row's."""
    if not root.exists():
        raise UserError(f"{root} does not exist. {_GIVE}")
    if is_table(root):
        listing = _in_table(read_table(root, params, training=False), params, within)
    elif tables := parquet_in(root):
        from cbmflow.data.parquet import any_rows

        listing = Listing(root, any_rows(tables, params.label), {}, [])
    else:
        files = list(_in_folders(root)) if root.is_dir() else [Found(root, printable(root.name), "", None)]
        listing = Listing(root, files, {}, [])
        # An archive's own table cannot be given by itself. Beside a user's images, one may be just predictions.
        if within and (params.label or len({found.label for found in files}) < 2):
            listed = table_in(root, params, training=False)
            listing = _in_table(listed, params, within) if listed else listing
    if not listing.files:
        raise UserError(f"Found no image in {root}. {_GIVE}")
    return listing


def _in_table(listed: Table, params: DataParams, within: Path | None) -> Listing:
    """Paths start from the table's folder, or from where those of the training data do."""
    lookups = [Lookup(listed.path.parent, folder, within) for folder in (None, params.folder)]
    paths = [listed.cell(cells, "image") for _, cells in listed.rows[:20]]
    return table.any_rows(listed, max(lookups, key=lambda lookup: sum(bool(lookup.find(path)) for path in paths)))


def _in_folders(root: Path) -> Iterator[Found]:
    files = [file for file in walk(root) if file.parent != root or file.suffix.lower() in IMAGE_SUFFIXES]
    folders = [file.parent.relative_to(root).parts for file in files]
    split = any(len(parts) > 1 for parts in folders) and all(
        parts[0].lower() in SPLIT_NAMES for parts in folders if parts
    )
    for file, parts in zip(files, folders, strict=True):
        yield Found(file, printable(file.relative_to(root).as_posix()), printable("/".join(parts[split:])), None)


def with_classes(
    listing: Listing, classes: Sequence[str], names: Mapping[str, str]
) -> tuple[list[Found], dict[str, int]]:
    """Each image with the class that it names, or none; and how many lie under each name that is no class."""
    class_of, name_of, in_table = matcher(classes), namer(names), is_table(listing.root)
    files, unknown = [], Counter[str]()
    for found in listing.files:
        parts = [found.label] if found.cell or in_table else found.label.split("/")
        label = next(filter(None, (class_of(name_of(part)) or class_of(part) for part in parts)), "")
        if found.label and not label:
            unknown[parts[0]] += 1
        files.append(replace(found, label=label))
    return files, dict(unknown.most_common())
