"""Tell which kind of data a path holds, and list it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cbmflow.data.columns import NoTable, Table, read_table
from cbmflow.data.folders import IMAGE_SUFFIXES, NoClasses, children, scan, walk
from cbmflow.data.listing import SPLIT_NAMES, Listing, matcher, printable
from cbmflow.data.lookup import Lookup
from cbmflow.data.sheets import SUFFIXES, is_table
from cbmflow.data.table import scan_table
from cbmflow.data.unpacked import Origin, Unpacked, is_packed, name_of
from cbmflow.errors import UserError
from cbmflow.params import DataParams


@contextmanager
def opened(origin: Origin, params: DataParams, unpacked: Unpacked, ask: bool) -> Iterator[tuple[Path, Path | None]]:
    """The data as a path and, if it comes from an archive, the folder that it must stay within."""
    if not is_packed(origin):
        yield Path(origin), None
        return
    unpacked.update(origin, ask)
    with contents(unpacked, name_of(origin), params) as found:
        yield found


@contextmanager
def contents(unpacked: Unpacked, name: str, params: DataParams) -> Iterator[tuple[Path, Path | None]]:
    """The same for the archive that is already unpacked, which messages call `name`."""
    try:
        yield _unwrapped(unpacked.folder, params), unpacked.folder.resolve()
    except UserError as error:
        message = str(error).replace(str(unpacked.folder), name)
        raise UserError(f"{message} To change or choose among its files, unpack the archive yourself.") from None


def _unwrapped(folder: Path, params: DataParams) -> Path:
    """Down through folders that hold just one other, unless that is a split, or a class with its images."""
    entries = children(folder)
    inner = [entry for entry in entries if entry.is_dir()]
    if len(inner) != 1 or inner[0].name.lower() in SPLIT_NAMES:
        return folder
    if any(entry.suffix.lower() == ".parquet" for entry in entries):
        return folder
    if not any(entry.is_dir() or is_table(entry) for entry in children(inner[0])):
        return folder
    labelled = any("label" in table.roles for table in _image_tables(folder, params, training=False))
    return folder if labelled else _unwrapped(inner[0], params)


def list_data(
    root: Path, params: DataParams | None = None, names: Mapping[str, str] | None = None, within: Path | None = None
) -> Listing:
    """Class folders, Parquet, or a table of paths and labels. `names` are for its labels."""
    params, names = params or DataParams(), names or {}
    listing = _found(root, params, packed=bool(within))
    if isinstance(listing, Table):
        listing = scan_table(listing, Lookup(listing.path.parent, params.folder, within), params, names)
    elif params.group:
        raise UserError(f"data.group names a column, and {root} is no CSV, TSV or xlsx file. Give one, or unset it.")
    if names:
        listing.rename(names)
    listing.check_sizes()
    return listing


def _found(root: Path, params: DataParams, packed: bool) -> Listing | Table:
    if is_table(root) and root.exists():
        return read_table(root, params, training=True)
    if tables := parquet_in(root):
        from cbmflow.data.parquet import scan_parquet

        return scan_parquet(root, tables, params.label)
    chosen = params.image or params.label or params.group
    return (table_in(root, params, training=True) if chosen else None) or _folders_or_table(root, params, packed)


def _folders_or_table(root: Path, params: DataParams, packed: bool) -> Listing | Table:
    if not (beside := _tables(root)):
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


def _tables(folder: Path) -> list[Path]:
    return [p for p in children(folder) if p.suffix.lower() in SUFFIXES and p.is_file()] if folder.is_dir() else []


def _image_tables(folder: Path, params: DataParams, training: bool) -> list[Table]:
    found = []
    for path in _tables(folder):
        with suppress(NoTable):
            found.append(read_table(path, params, training))
    return found


def table_in(folder: Path, params: DataParams, training: bool) -> Table | None:
    """The table of images at the top of a folder, if it has one."""
    if len(tables := _image_tables(folder, params, training)) > 1:
        raise UserError(
            f"Both {tables[0].path} and {tables[1].path.name} list images. Give one file, with a split column if they "
            "are splits."
        )
    return tables[0] if tables else None


def parquet_in(root: Path) -> list[Path]:
    if root.is_file():
        with root.open("rb") as stream:  # the hub's cache keeps a file under a name with no suffix
            return [root] if root.suffix.lower() == ".parquet" or stream.read(4) == b"PAR1" else []
    tables, folders = [], set()
    for file in walk(root) if root.is_dir() else ():
        if file.suffix.lower() == ".parquet":
            tables.append(file)
        elif file.suffix.lower() in IMAGE_SUFFIXES and file.parent != root:
            folders.add(file.parent)
        if len(folders) > 1:  # one folder of pictures may be a dataset card's; two are classes
            return []
    return tables
