"""What every reader of data is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cbmflow.data.labels import IGNORED
from cbmflow.data.listing import Listing
from cbmflow.params import DataParams


@dataclass(frozen=True)
class DataSource:
    root: Path
    params: DataParams
    training: bool
    """If not, the images are for an audit, and may lack labels."""
    names: Mapping[str, str]
    """From data.names."""
    within: Path | None
    """If it comes from an archive, the folder that every file must lie in."""


def left_out_by_folder(path: str, params: DataParams) -> str | None:
    """The reason, if data.ignore names a folder on that path."""
    return IGNORED if params.ignore and not params.ignored.isdisjoint(path.split("/")[:-1]) else None


class Reader(ABC):
    @abstractmethod
    def accepts(self, source: DataSource) -> bool: ...

    @abstractmethod
    def read(self, source: DataSource) -> Listing:
        """List the images, opening few or none, or raise `UserError`."""
