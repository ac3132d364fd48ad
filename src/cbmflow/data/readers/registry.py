"""The readers of data, as ``module:class``. The first that accepts a path reads it."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cbmflow.data.listing import Listing
from cbmflow.data.naming import ClassNames, Reading
from cbmflow.data.readers.base import DataSource
from cbmflow.data.sheets import is_list_or_table
from cbmflow.errors import Remedy, UnclearData, UserError
from cbmflow.params import DataParams
from cbmflow.prose import quoted

READERS = [
    "table:TableReader",
    "parquet:ParquetReader",
    "folder:FolderReader",
]
_GIVE = "Give a folder of images, with or without a folder for each class."
_MOST_QUESTIONS = 3


def _read(source: DataSource) -> Listing:
    readers = (pkgutil.resolve_name(f"{__package__}.{entry}")() for entry in READERS)
    return next(reader for reader in readers if reader.accepts(source)).read(source)


def list_data(
    root: Path, params: DataParams | None = None, names: Mapping[str, str] | None = None, within: Path | None = None
) -> Listing:
    """Images to train on. `names` are for their labels. Of unclear data, each remedy is tried before it is offered."""
    source = DataSource(root, params or DataParams(), True, names or {}, within)
    try:
        return _for_training(source)
    except UnclearData as error:
        working = [whole for remedy in error.remedies if (whole := _completed(remedy, source, _MOST_QUESTIONS))]
        raise UnclearData(error.cause, *(working or error.remedies[:1])) from None


def _for_training(source: DataSource) -> Listing:
    listing, params, names = _read(source), source.params, source.names
    if params.group and not is_list_or_table(listing.root):
        raise UserError(
            f"data.group names a column, and {source.root} is no CSV, TSV or xlsx file. Give one, or unset it."
        )
    if names:
        readings = names if isinstance(names, ClassNames) else ClassNames([Reading(names)])
        fitted, unnamed = readings.fitted(listing.classes, params.names_start)
        listing.rename(fitted)
        if unnamed:
            listing.notes.append(f"data.names has no name for {quoted(unnamed)}, so each is its own.")
    listing.check_sizes()
    listing.check_splits(params.split_names)
    listing.notes += listing.split_notes()
    return listing


def _completed(remedy: Remedy, source: DataSource, questions: int) -> Remedy | None:
    """With the likeliest answer to any question that follows from it. None if the data is refused all the same."""
    settings = source.params.model_dump() | dict(remedy.settings)
    try:
        _for_training(replace(source, root=remedy.data or source.root, params=DataParams.model_validate(settings)))
    except UnclearData as error:
        if questions == 1 or not error.remedies:
            return None
        then = error.remedies[0]
        both = Remedy(f"{remedy.when}, and {then.when}", {**remedy.settings, **then.settings}, then.data or remedy.data)
        return _completed(both, source, questions - 1)
    except (UserError, ValueError):
        return None
    return remedy


def list_incoming(root: Path, params: DataParams, within: Path | None = None) -> Listing:
    """New images for an audit, with their labels if they have any."""
    if not root.exists():
        raise UserError(f"{root} does not exist. {_GIVE}")
    if not (listing := _read(DataSource(root, params, False, {}, within))).files:
        raise UserError(f"Found no image in {root}. {_GIVE}")
    return listing
