"""Tell which kind of data a path holds, and list it."""

from pathlib import Path

from cbmflow.data.folders import IMAGE_SUFFIXES, scan, walk
from cbmflow.data.listing import Listing


def list_data(root: Path, label_column: str | None = None) -> Listing:
    """Class folders, a Parquet file, or a folder that has Parquet files and no folder of images."""
    files = [root] if root.is_file() else []
    if root.is_dir() and not any(file.parent != root and file.suffix.lower() in IMAGE_SUFFIXES for file in walk(root)):
        files = list(walk(root))
    tables = [file for file in files if file.suffix.lower() == ".parquet"]
    if not tables:
        return scan(root)

    from cbmflow.data.parquet import scan_parquet

    return scan_parquet(root, tables, label_column)
