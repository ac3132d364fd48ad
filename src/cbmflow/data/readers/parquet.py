"""Find the Parquet files of a data set."""

from pathlib import Path

from cbmflow.data.listing import Listing
from cbmflow.data.readers.base import DataSource, Reader
from cbmflow.data.walking import IMAGE_SUFFIXES, walk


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


class ParquetReader(Reader):
    def accepts(self, source: DataSource) -> bool:
        self._files = parquet_in(source.root)
        return bool(self._files)

    def read(self, source: DataSource) -> Listing:
        from cbmflow.data.readers.parquet_rows import any_rows, scan_parquet  # pyarrow is slow to import

        if source.training:
            return scan_parquet(source.root, self._files, source)
        return Listing(source.root, any_rows(self._files, source.params.label), {}, [])
