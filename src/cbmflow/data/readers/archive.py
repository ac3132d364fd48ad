"""An archive is unpacked, and the other readers then take what it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cbmflow.data.listing import SPLIT_NAMES
from cbmflow.data.readers.table import image_tables
from cbmflow.data.sheets import is_table
from cbmflow.data.unpacked import Origin, UnpackedArchive, is_packed, name_of
from cbmflow.data.walking import children
from cbmflow.errors import UserError
from cbmflow.params import DataParams


@contextmanager
def opened(origin: Origin, params: DataParams, unpacked: UnpackedArchive) -> Iterator[tuple[Path, Path | None]]:
    """The data as a path and, if it comes from an archive, the folder that it must stay within."""
    if not is_packed(origin):
        yield Path(origin), None
        return
    unpacked.update(origin)
    try:
        yield _unwrapped(unpacked.folder, params), unpacked.folder.resolve()
    except UserError as error:
        message = str(error).replace(str(unpacked.folder), name_of(origin))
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
    labelled = any("label" in table.roles for table in image_tables(folder, params, training=False))
    return folder if labelled else _unwrapped(inner[0], params)
