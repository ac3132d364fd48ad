"""Which addresses can be a registry, and where one that is a database keeps its files."""

import os
import re
from pathlib import Path

import platformdirs
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.db.utils import create_sqlalchemy_engine
from sqlalchemy import make_url

from cbmflow.errors import UserError

_FOLDER = "a folder, which MLflow no longer takes as a registry"
_UNITY_CATALOG = "Unity Catalog, which cannot search for models by name and needs names of three parts"
_UNSUPPORTED = {
    "": _FOLDER,
    "file": _FOLDER,
    "azureml": "Azure ML, which lacks the logged models of MLflow 3",
    "databricks": "Databricks, whose workspace registry has no aliases to name a champion with",
    "databricks-uc": _UNITY_CATALOG,
    "uc": _UNITY_CATALOG,
}


def _kind(uri: str) -> str:
    """The scheme, less a database's driver. Databricks' addresses may be nothing but a scheme."""
    if uri in ("databricks", "databricks-uc"):
        return uri
    scheme = re.match(r"([a-z][\w-]+)(\+\w+)?:", uri.lower())
    return scheme[1] if scheme else ""


def check_kind(uri: str) -> None:
    """Refuse a value of MLFLOW_TRACKING_URI that cannot work, without contacting it."""
    if what := _UNSUPPORTED.get(_kind(uri)):
        raise UserError(
            f"MLFLOW_TRACKING_URI is {what}. Set it to an MLflow 3 server or a sqlite:/// address, or unset it."
        )


def check_no_second_registry(uri: str) -> None:
    """MLflow's own tools would look for the models at MLFLOW_REGISTRY_URI, and not find them."""
    other = os.environ.get("MLFLOW_REGISTRY_URI")
    if other and other.rstrip("/") != uri.rstrip("/"):
        what = _UNSUPPORTED.get(_kind(other), "another place than the one that holds the runs")
        raise UserError(
            f"MLFLOW_REGISTRY_URI is {what}. cbmflow keeps runs and models together, in the workspace or at "
            "MLFLOW_TRACKING_URI. Unset MLFLOW_REGISTRY_URI."
        )


def is_database(uri: str) -> bool:
    return _kind(uri) in DATABASE_ENGINES


def sqlite_file(uri: str) -> Path | None:
    if _kind(uri) != "sqlite":
        return None
    name = make_url(uri).database
    if not name or name == ":memory:":
        raise UserError("MLFLOW_TRACKING_URI names no file. Write it as sqlite:////path/to/mlflow.db, or unset it.")
    return Path(name).resolve()


def connect_once(uri: str) -> None:
    """MLflow would try a database that it cannot open for 100 silent seconds."""
    if file := sqlite_file(uri):
        file.parent.mkdir(parents=True, exist_ok=True)
    engine = create_sqlalchemy_engine(uri)
    engine.connect().close()
    engine.dispose()


_connected_inodes: dict[str, int] = {}


def note_connection(uri: str, database: Path) -> None:
    _connected_inodes[uri] = database.stat().st_ino


def reconnect_if_replaced(uri: str, database: Path) -> None:
    """MLflow stays connected to a file that was deleted, or restored from a backup, and has no public way to let go."""
    if uri not in _connected_inodes or (database.exists() and database.stat().st_ino == _connected_inodes[uri]):
        return
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as ModelStore
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as RunStore
    from mlflow.tracking._model_registry.registry import ModelRegistryStoreRegistry
    from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry

    for store, stores in ((RunStore, TrackingStoreRegistry), (ModelStore, ModelRegistryStoreRegistry)):
        store._engine_map.pop(uri, None)
        stores._get_store_with_resolved_uri.cache_clear()


def artifact_home(outside: str | None, own_database: Path) -> str | None:
    """Where a new experiment is to keep its files. A server chooses for itself.

    For a database, MLflow would choose ./mlruns.
    """
    if not outside or (file := sqlite_file(outside)) == own_database.resolve():
        return own_database.with_name("artifacts").as_uri()
    if file:
        return file.with_name(f"{file.stem}-artifacts").as_uri()
    if is_database(outside):
        return (platformdirs.user_data_path("cbmflow") / "mlflow-artifacts").as_uri()
    return None
