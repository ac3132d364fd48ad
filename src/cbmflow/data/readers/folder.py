"""Find the images in class folders, with or without train, val and test above them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cbmflow.data.listing import SPLIT_NAMES, ListedImage, Listing, matcher, printable
from cbmflow.data.readers.base import DataSource, Reader
from cbmflow.data.readers.table import list_table, table_in, tables_in
from cbmflow.data.readers.table_columns import Table
from cbmflow.data.walking import IMAGE_SUFFIXES, children, walk
from cbmflow.errors import UserError
from cbmflow.params import DataParams

_LAYOUT = "Put each class's images in a folder named after the class, as in photos/daisy/1.jpg."


class NoClasses(UserError):
    """The folders do not tell two classes apart."""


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
            files.append(ListedImage(file, path, printable(inner[0]), given.get(parts[0])))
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


def _folders_or_table(root: Path, params: DataParams, packed: bool) -> Listing | Table:
    if not (beside := tables_in(root)):
        return scan(root)
    try:
        listing = scan(root)
    except NoClasses as error:
        if table := table_in(root, params, training=True):
            return table
        raise UserError(f"{error} Or, if {beside[0].name} lists the images, give that file.") from None
    # An archive's table cannot be given by itself. A folder's may be stale, and must not hide new photos.
    with suppress(UserError):
        if packed and (table := table_in(root, params, training=True)) and _says_more(table, listing):
            return table
    listing.notes.append(
        f"The folders give the classes, so any labels, splits and groups in {printable(beside[0].name)} are not used. "
        "To use them, name its column of classes in data.label."
    )
    return listing


def _says_more(table: Table, folders: Listing) -> bool:
    is_class = matcher(folders.classes)
    if "group" in table.roles or ("split" in table.roles and not any(found.split for found in folders.files)):
        return True
    return not any(is_class(table.cell(cells, "label")) for _, cells in table.rows)


def _any_images(root: Path) -> Iterator[ListedImage]:
    """A label is as yet just the folders above the image."""
    if not root.is_dir():
        yield ListedImage(root, printable(root.name), "", None)
        return
    paths = [file for file in walk(root) if file.parent != root or file.suffix.lower() in IMAGE_SUFFIXES]
    folders = [file.parent.relative_to(root).parts for file in paths]
    has_splits = any(len(parts) > 1 for parts in folders) and all(
        parts[0].lower() in SPLIT_NAMES for parts in folders if parts
    )
    for file, parts in zip(paths, folders, strict=True):
        label = "/".join(parts[1:] if has_splits else parts)
        yield ListedImage(file, printable(file.relative_to(root).as_posix()), printable(label), None)


class FolderReader(Reader):
    """It also says what is wrong with a path that no reader takes."""

    def accepts(self, source: DataSource) -> bool:
        return True

    def read(self, source: DataSource) -> Listing:
        root, params = source.root, source.params
        found: Listing | Table
        if source.training:
            chosen = table_in(root, params, training=True) if params.image or params.label or params.group else None
            found = chosen or _folders_or_table(root, params, packed=bool(source.within))
        else:
            found = Listing(root, list(_any_images(root)), {}, [])
            found.labels_are_folders = True
            # An archive's own table cannot be given by itself. Beside a user's images, one may be just predictions.
            if source.within and (params.label or len({image.label for image in found.files}) < 2):
                found = table_in(root, params, training=False) or found
        return list_table(found, source) if isinstance(found, Table) else found
