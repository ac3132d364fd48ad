"""Read the workspace's own registry straight from its SQLite file, as MLflow's client takes seconds to start."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cbmflow.encoders import factories
from cbmflow.errors import UserError
from cbmflow.model_folder import CARD, ModelFolder
from cbmflow.stores.mlflow.reader import UNNUMBERED_TAG, RegistryEntry, RegistryReader
from cbmflow.stores.workspace import Workspace

_QUERIES = (
    "SELECT version, creation_time, source FROM model_versions "
    "WHERE name = ? AND current_stage IS NOT 'Deleted_Internal' ORDER BY version",
    "SELECT alias, version FROM registered_model_aliases WHERE name = ?",
    "SELECT version, key, value FROM model_version_tags WHERE name = ?",
    "SELECT version, key, value FROM model_versions JOIN latest_metrics ON run_uuid = run_id WHERE name = ?",
)


class DirectReader(RegistryReader):
    """The registry as it was at one moment."""

    def read(self) -> bool:
        """False if that takes MLflow: the registry is elsewhere, not made yet, damaged, or laid out in another way."""
        if self.external or self._making.exists():
            return False
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as db:
            db.execute("BEGIN")
            self._versions, aliases, tags, metrics = (db.execute(query, [self.name]).fetchall() for query in _QUERIES)
            self._aliases, self._tags, self._metrics = dict(aliases), _by_version(tags), _by_version(metrics)
            return True
        return False

    def listed(self) -> list[RegistryEntry]:
        entries = (RegistryEntry.of(version, made, self._tags[version]) for version, made, _ in self._versions)
        return [entry for entry in entries if UNNUMBERED_TAG not in entry.tags]

    def aliases(self) -> dict[str, int]:
        return self._aliases

    def metrics(self, version: int) -> dict[str, float]:
        return self._metrics[version]

    @contextmanager
    def download(self, version: int) -> Iterator[Path]:
        (source,) = (source for number, _, source in self._versions if number == version)
        folder = self.folder / "artifacts" / "models" / source.removeprefix("models:/") / "artifacts/artifacts/model"
        if (folder / CARD).is_file():
            factories.allow_in(folder, self._root)
            yield folder
        else:  # MLflow's own tools may have registered it from anywhere
            with _through_mlflow(Workspace(self._root), self.name).download(version) as fetched:
                yield fetched


def _by_version(rows: list[tuple]) -> dict[int, dict]:
    found = defaultdict[int, dict](dict)
    for version, key, value in rows:
        found[version][key] = value
    return found


def _through_mlflow(workspace: Workspace, name: str) -> RegistryReader:
    from cbmflow.stores.mlflow.registry import Registry

    return Registry(workspace, name)


def reader_of(workspace: Workspace, name: str | None = None) -> RegistryReader:
    """The quickest way to read the models of that name, or of the workspace's own."""
    direct = DirectReader(workspace, name or workspace.params_file().params().registry.name)
    return direct if workspace.exists and direct.read() else _through_mlflow(workspace, direct.name)


@contextmanager
def model_at(uri: str, root: Path) -> Iterator[ModelFolder]:
    if not (match := re.fullmatch(r"models:/([\w.-]+)[@/]([\w-]+)", uri)):
        raise UserError(f"Cannot read '{uri}'. Write it as models:/cbmflow@champion or models:/cbmflow/3.")
    registry = reader_of(Workspace.at(root), match[1])
    with registry.download(registry.resolve(match[2])) as folder:
        yield ModelFolder.read(folder)
