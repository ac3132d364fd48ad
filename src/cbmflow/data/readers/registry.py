"""The readers of data, as ``module:class``. The first that accepts a path reads it."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path

from cbmflow.data.listing import Listing
from cbmflow.data.readers.base import DataSource
from cbmflow.data.sheets import is_table
from cbmflow.errors import UserError
from cbmflow.params import DataParams

READERS = [
    "table:TableReader",
    "parquet:ParquetReader",
    "folder:FolderReader",
]
_GIVE = "Give a folder of images, with or without a folder for each class."


def _read(source: DataSource) -> Listing:
    readers = (pkgutil.resolve_name(f"{__package__}.{entry}")() for entry in READERS)
    return next(reader for reader in readers if reader.accepts(source)).read(source)


def list_data(
    root: Path, params: DataParams | None = None, names: Mapping[str, str] | None = None, within: Path | None = None
) -> Listing:
    """Images to train on. `names` are for their labels."""
    listing = _read(DataSource(root, params := params or DataParams(), True, names or {}, within))
    if params.group and not is_table(listing.root):
        raise UserError(f"data.group names a column, and {root} is no CSV, TSV or xlsx file. Give one, or unset it.")
    if names:
        listing.rename(names)
    listing.check_sizes()
    return listing


def list_incoming(root: Path, params: DataParams, within: Path | None = None) -> Listing:
    """New images for an audit, with their labels if they have any."""
    if not root.exists():
        raise UserError(f"{root} does not exist. {_GIVE}")
    if not (listing := _read(DataSource(root, params, False, {}, within))).files:
        raise UserError(f"Found no image in {root}. {_GIVE}")
    return listing
