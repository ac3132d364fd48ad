"""What can be asked of a registry without changing it."""

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cbmflow.errors import UserError
from cbmflow.params import RegistryParams
from cbmflow.promotion.status import CHAMPION
from cbmflow.stores.layout import RECIPES
from cbmflow.stores.workspace import Workspace

KEY_TAG = "cbmflow_key"
UNNUMBERED_TAG = "cbmflow_unnumbered"


@dataclass(frozen=True)
class RegistryEntry:
    version: int
    created: datetime
    tags: dict[str, str]

    @classmethod
    def of(cls, version: int | str, milliseconds: int, tags: dict[str, str]) -> "RegistryEntry":
        return cls(int(version), datetime.fromtimestamp(milliseconds // 1000, UTC), tags)


class RegistryReader(ABC):
    """The workspace's own registry, or the one at ``MLFLOW_TRACKING_URI``."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.name, self._root = name, workspace.root
        self.folder = workspace.private / "mlflow"
        self._database, self._making = self.folder / "mlflow.db", self.folder / "making"
        self.external = os.environ.get("MLFLOW_TRACKING_URI")
        self.is_own = not self.external and name == RegistryParams().name

    @abstractmethod
    def listed(self) -> list[RegistryEntry]:
        """Oldest first."""

    @abstractmethod
    def aliases(self) -> dict[str, int]: ...

    @abstractmethod
    def metrics(self, version: int) -> dict[str, float]: ...

    @abstractmethod
    def download(self, version: int) -> AbstractContextManager[Path]:
        """A version's model folder, for as long as the block lasts. It is only to be read."""

    def resolve(self, reference: str) -> int:
        """The version that a number or an alias stands for."""
        versions, aliases = [entry.version for entry in self.listed()], self.aliases()
        if not versions and Workspace(self._root).recipes() and self.is_own:
            raise UserError(
                f"The registry is empty, though {RECIPES}/ records versions. Put back .cbmflow/mlflow from a backup, "
                "set MLFLOW_TRACKING_URI to the registry that has them, or train here with: cbmflow run"
            )
        if not versions:
            raise UserError(f"No model is registered as '{self.name}' yet. Train one with: cbmflow run DATA")
        version = int(reference) if reference.isdecimal() else aliases.get(reference.removeprefix("@"))
        if version is None and reference.removeprefix("@") == CHAMPION:
            raise UserError(f"No version is the champion yet. Approve one, as in: cbmflow promote {versions[-1]}")
        if version is None or version not in versions:
            choices = ", ".join([*sorted(aliases), *map(str, versions)])
            raise UserError(f"There is no model '{reference}'. Give a model folder, or one of: {choices}.")
        return version
