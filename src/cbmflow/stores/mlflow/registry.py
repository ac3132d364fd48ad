"""Logging runs, and registering and fetching versions."""

import filecmp
import shutil
import sqlite3
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.models import ModelSignature
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from sqlalchemy import URL, make_url

from cbmflow import files
from cbmflow.encoders import factories
from cbmflow.encoders.spec import PACKED
from cbmflow.errors import CbmflowError
from cbmflow.files import PARTIAL, digest
from cbmflow.model_folder import CARD, WEIGHTS, ModelFolder
from cbmflow.stores.failures import explained
from cbmflow.stores.mlflow import address, trials
from cbmflow.stores.mlflow.reader import KEY_TAG, UNNUMBERED_TAG, RegistryEntry, RegistryReader
from cbmflow.stores.workspace import Workspace

PRIORS = "untaught.safetensors"
BASELINES = "baselines"
AUDIT = "audit/audit.json"
_REQUIREMENTS = (
    "torch",
    "torchvision",
    "open_clip_torch",
    "openvino",
    "openvino-telemetry",
    "timm",
    "huggingface_hub",
    "safetensors",
    "pillow",
    "pillow-heif",
    "platformdirs",
    "pydantic",
    "scipy",
)
# Where MLflow's SQLite store keeps absolute paths.
_LOCATIONS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


@dataclass(frozen=True)
class NewVersion:
    """What is recorded with one version."""

    key: str
    """A digest of everything that makes it a new version."""
    model: ModelFolder
    params: Mapping[str, Any]
    metrics: Mapping[str, float]
    tags: Mapping[str, str]
    version_tags: Mapping[str, str]
    """Those that may change later, which the run therefore does not get."""
    artifacts: Mapping[str, Path]
    after: int
    """Its number must be higher than this, even if the registry has lost the versions up to it."""


class Registry(RegistryReader):
    """Through MLflow's client."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        super().__init__(workspace, name)
        database = self._database
        self.uri = self.external or URL.create("sqlite", database=str(database)).render_as_string()
        if self.external:
            address.check_kind(self.external)
        else:
            workspace.require()
            self.folder.mkdir(parents=True, exist_ok=True)
            address.reconnect_if_replaced(self.uri, database)
        with self._errors(), nullcontext() if self.external else self._whole(database):
            self._artifacts = address.artifact_home(self.external, database)
            if self.external and address.is_database(self.uri):
                address.connect_once(self.uri)
            self.client = mlflow.MlflowClient(self.uri, self.uri)
            if self._artifacts and not self.external:
                self._follow_move(database, self._artifacts)
                address.note_connection(self.uri, database)

    @classmethod
    def of(cls, workspace: Workspace) -> "Registry":
        return cls(workspace, workspace.params_file().params().registry.name)

    @contextmanager
    def _whole(self, database: Path) -> Iterator[None]:
        """MLflow makes its tables in many steps, and cannot go on from half of them."""
        making = self._making
        if database.exists() and not making.exists():
            yield
            return
        with FileLock(self.folder / "making.lock"):
            if making.exists() or not database.exists():
                making.touch()
                for leftover in self.folder.glob(f"{database.name}*"):
                    leftover.unlink()
            yield
            making.unlink(missing_ok=True)

    def absolute_uri(self) -> str:
        """`uri`, for a process that runs in another folder."""
        if file := address.sqlite_file(self.uri):
            return make_url(self.uri).set(database=str(file)).render_as_string()
        return self.uri

    def _follow_move(self, database: Path, artifacts: str) -> None:
        experiment = self.client.get_experiment_by_name(self.name)
        if experiment and (old := experiment.artifact_location) != artifacts:
            with closing(sqlite3.connect(database)) as connection, connection:
                for table, column in _LOCATIONS.items():
                    connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, artifacts))

    def _errors(self) -> AbstractContextManager[None]:
        where = "the registry at MLFLOW_TRACKING_URI" if self.external else self.folder
        return explained("MLflow failed", f"Check {where}, and run again.")

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Point MLflow's global functions here for a moment."""
        before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        if before != self.uri:
            mlflow.set_tracking_uri(self.uri)
        try:
            with self._errors():
                yield
        finally:
            if before != self.uri:
                mlflow.set_tracking_uri(before)

    def check_ready(self) -> None:
        """Raise now whatever would stop a version from being registered after the training."""
        address.check_no_second_registry(self.uri)
        mark = f"cbmflow-check-{digest(str(self._root))[:12]}"  # other workspaces may be checking too
        with self._errors():
            experiment = self.client.get_experiment_by_name(self.name)
            if not address.is_database(self.uri):
                trials.check_logged_models(self.client, experiment)
            experiment = self._experiment()  # a server says where files go only once there is an experiment
            trials.check_not_deleted(experiment)
            trials.check_may_write(self.client, self.name, experiment.experiment_id, mark)
            trials.check_artifact_store(experiment.artifact_location, self.uri, mark)

    def _experiment(self) -> Any:
        """The one that holds the runs, which is made on first use."""
        found = self.client.get_experiment_by_name(self.name)
        return found or self.client.get_experiment(self.client.create_experiment(self.name, self._artifacts))

    def _versions(self) -> list[Any]:
        with self._errors():
            found = self.client.search_model_versions(f"name = '{self.name}'")
        return [version for version in found if UNNUMBERED_TAG not in version.tags]

    def listed(self) -> list[RegistryEntry]:
        entries = (
            RegistryEntry.of(each.version, each.creation_timestamp, dict(each.tags)) for each in self._versions()
        )
        return sorted(entries, key=lambda entry: entry.version)

    def find(self, key: str) -> int | None:
        """The version registered under `key`, if its model is still whole."""
        for version in self._versions():
            if version.tags.get(KEY_TAG) == key and self._is_whole(version):
                return int(version.version)
        return None

    def _is_whole(self, version: Any) -> bool:
        try:
            with self.download(int(version.version)) as folder:
                return all((folder / name).exists() for name in (CARD, WEIGHTS))
        except CbmflowError:
            if self.external:  # an outage is no reason to register again
                raise
            return False

    def aliases(self) -> dict[str, int]:
        with self._errors():
            found = self.client.search_registered_models(f"name = '{self.name}'")
            aliases = self.client.get_registered_model(self.name).aliases if found else {}
        return {alias: int(version) for alias, version in aliases.items()}

    def tags(self, version: int) -> dict[str, str]:
        with self._errors():
            return dict(self.client.get_model_version(self.name, str(version)).tags)

    def metrics(self, version: int) -> dict[str, float]:
        with self._errors():
            return dict(self.client.get_run(self.client.get_model_version(self.name, str(version)).run_id).data.metrics)

    def set_tag(self, version: int, key: str, value: str) -> None:
        with self._errors():
            self.client.set_model_version_tag(self.name, str(version), key, value)

    def set_alias(self, alias: str, version: int) -> None:
        with self._errors():
            self.client.set_registered_model_alias(self.name, alias, str(version))

    def register(self, entry: NewVersion) -> int:
        """Log a run and register its model. The version appears last, so it is never seen half written."""
        with self._current(), tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            experiment_id = self._experiment().experiment_id
            if not self.external:  # only this run can be logging, so any other was killed
                for killed in self.client.search_runs([experiment_id], "status = 'RUNNING' and tags.model_id != ''"):
                    self.client.set_terminated(killed.info.run_id, "KILLED")
            model, source = Path(scratch, "model"), Path(scratch, "source")
            for name, data in entry.model.contents.items():
                files.write(model / name, data)
            if entry.model.backbone.is_packed:
                shutil.copyfile(entry.model.backbone.packed_file(), model / PACKED)
            shutil.copytree(Path(__file__).parents[2], source / "cbmflow", ignore=shutil.ignore_patterns("__pycache__"))
            with mlflow.start_run(experiment_id=experiment_id, tags=dict(entry.tags)) as run:
                mlflow.log_params(dict(entry.params))
                mlflow.log_metrics(dict(entry.metrics))
                self._log(run.info.run_id, entry.artifacts)
                logged = mlflow.pyfunc.log_model(
                    name="model",
                    python_model=str(Path(__file__).with_name("pyfunc.py")),
                    artifacts={"model": str(model), "source": str(source)},
                    signature=ModelSignature(
                        Schema([ColSpec("binary")]),
                        Schema(
                            [
                                ColSpec("string", "label", required=False),
                                ColSpec("double", "probability"),
                                ColSpec("boolean", "unknown"),
                                ColSpec("string", "nearest"),
                            ]
                        ),
                        ParamSchema([ParamSpec("top", "long", 0)]),
                    ),
                    pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in _REQUIREMENTS],
                )
            if entry.model.backbone.is_packed and not self.external:
                self._share_backbone(logged.model_id)
            if not self.client.search_registered_models(f"name = '{self.name}'"):
                self.client.create_registered_model(self.name)
            tags = {**entry.tags, **entry.version_tags, KEY_TAG: entry.key}
            return self._add_version(logged, run.info.run_id, tags, entry.after)

    def _add_version(self, logged: Any, run: str, tags: dict[str, str], after: int) -> int:
        """MLflow takes no number, but counts on from its last version, even a deleted one."""

        def create(tags: dict[str, str]) -> str:
            made = self.client.create_model_version(self.name, logged.model_uri, run, tags, model_id=logged.model_id)
            return str(made.version)

        if after <= max((int(version.version) for version in self._versions()), default=0):
            return int(create(tags))
        while int(number := create(tags | {UNNUMBERED_TAG: "yes"})) <= after:
            self.client.delete_model_version(self.name, number)
        self.client.delete_model_version_tag(self.name, number, UNNUMBERED_TAG)
        return int(number)

    def _share_backbone(self, model_id: str) -> None:
        """Versions with the same backbone take its space once, where the disk has hard links."""
        copies = list(self.folder.glob(f"artifacts/models/*/artifacts/artifacts/model/{PACKED}"))
        (new,) = (path for path in copies if model_id in path.parts)
        if same := next((path for path in copies if path != new and filecmp.cmp(path, new, shallow=False)), None):
            with suppress(OSError):
                (link := new.with_name(f".{PARTIAL}")).hardlink_to(same)
                link.replace(new)

    def _files_of(self, run: str) -> Any:
        # The client remembers where a run's files lie by the run's id, which a copy of the workspace shares.
        return get_artifact_repository(self.client.get_run(run).info.artifact_uri, tracking_uri=self.uri)

    def _log(self, run: str, artifacts: Mapping[str, Path]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, path in artifacts.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, Path(scratch, name))
            self._files_of(run).log_artifacts(scratch)

    def attach(self, version: int, artifacts: Mapping[str, Path]) -> None:
        """Add files to the run that made a version."""
        with self._current():
            self._log(self.client.get_model_version(self.name, str(version)).run_id, artifacts)

    @contextmanager
    def attached(self, version: int, names: Sequence[str]) -> Iterator[Path]:
        """A folder with those of these files and folders that a version's run has, for as long as the block lasts."""
        with tempfile.TemporaryDirectory() as scratch:
            with self._current():
                held = self._files_of(self.client.get_model_version(self.name, str(version)).run_id)
                present = {entry.path for entry in held.list_artifacts()}
                for name in names:
                    if name.partition("/")[0] in present:
                        held.download_artifacts(name, scratch)
            yield Path(scratch)

    @contextmanager
    def download(self, version: int) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            with self._current():
                location = self.client.get_model_version_download_uri(self.name, str(version))
                folder = mlflow.artifacts.download_artifacts(f"{location}/artifacts/model", dst_path=scratch)
            factories.allow_in(Path(folder), self._root)
            yield Path(folder)
