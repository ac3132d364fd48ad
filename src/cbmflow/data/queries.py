"""The images that someone asks a model about, in files, folders, tables, Parquet and archives."""

from collections.abc import Iterator
from pathlib import Path

from cbmflow.data.decode import ImageSource
from cbmflow.data.listing import printable
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.parquet import parquet_in
from cbmflow.data.readers.table import any_rows, open_table
from cbmflow.data.sheets import is_list_or_table
from cbmflow.data.survey import sources
from cbmflow.data.unpacked import UnpackedArchive
from cbmflow.data.unpacking import is_archive
from cbmflow.data.walking import walk
from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.params import DataParams

Queries = Iterator[tuple[str, ImageSource]]
"""Each image after its name."""


def holds_images(path: Path) -> bool:
    """Whether it is anything but one image."""
    return path.is_dir() or (path.is_file() and (is_list_or_table(path) or is_archive(path) or bool(parquet_in(path))))


def queries_in(path: Path, params: DataParams, unpacked: UnpackedArchive) -> Queries:
    """A table is read and an archive is unpacked at once, so that a bad one is refused before any other work."""
    if is_archive(path):
        unpacked.update(path)
        return _below(unpacked.folder, path)
    if is_list_or_table(path):
        listing = any_rows([open_table(path, DataSource(path, params, False, {}, None))])
        for name, reason in listing.stray.items():
            log.warning("Skipped %s: %s", name, reason)
        return ((printable(str(file)), file) for file in dict.fromkeys(image.file for image in listing.files))
    return _below(path, path)


def _below(root: Path, shown: Path) -> Queries:
    for file in walk(root) if root.is_dir() else [root]:
        name = printable(str(shown / file.relative_to(root)))
        if (file == root or file.suffix.lower() == ".parquet") and parquet_in(file):
            yield from _rows(file, name)
        else:
            yield name, file


def _rows(file: Path, name: str) -> Queries:
    from cbmflow.data.readers.parquet_rows import unlabelled_rows  # pyarrow is slow to import

    try:
        yield from ((f"{name}/{image.path}", source) for image, source in sources(unlabelled_rows(file)))
    except UserError as error:  # it may be a table of something else, such as of predictions
        log.warning("Skipped %s. %s", name, error)
