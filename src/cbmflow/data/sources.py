"""Tell which kind of data a path holds, and list it."""

from pathlib import Path

from cbmflow.data.folders import IMAGE_SUFFIXES, scan, walk
from cbmflow.data.listing import Listing


def list_data(root: Path, label_column: str | None = None) -> Listing:
    """Class folders, a Parquet file, or a folder of Parquet files."""
    if not (tables := tables_in(root)):
        return scan(root)

    from cbmflow.data.parquet import scan_parquet

    return scan_parquet(root, tables, label_column)


def tables_in(root: Path) -> list[Path]:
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
