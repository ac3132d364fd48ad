"""Prefect's and MLflow's own pages, for a workspace."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from cbmflow.runtime.loopback import LoopbackServer
from cbmflow.runtime.prefect_server import EmbeddedServer
from cbmflow.stores.mlflow import pages
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.workspace import Workspace


@dataclass(frozen=True)
class Pages:
    prefect: str
    prefect_password: str | None
    mlflow: str
    mlflow_password: str | None
    """Each password is ``user:password``, of an embedded server and for as long as that runs."""


def _without_password(url: str) -> str:
    return re.sub(r"://[^/]*@", "://", url)


@contextmanager
def opened(workspace: Workspace, prefect_port: int, mlflow_port: int) -> Iterator[Pages]:
    """A server is started for each tool that the environment names none for."""
    registry = Registry.of(workspace.require())
    with ExitStack() as stack:
        prefect = mlflow = mlflow_auth = None
        if not os.environ.get("PREFECT_API_URL"):
            prefect = stack.enter_context(EmbeddedServer(workspace.private / "prefect", pages=True, port=prefect_port))
        if not registry.uri.startswith(("http", "databricks")):
            settings = dict.fromkeys(
                ("_MLFLOW_SERVER_FILE_STORE", "_MLFLOW_SERVER_REGISTRY_STORE"), registry.absolute_uri()
            )
            settings[pages.AUTH_VARIABLE] = mlflow_auth = f"cbmflow:{secrets.token_hex(16)}"
            app, home = f"{pages.__name__}:application", workspace.private / "mlflow"
            mlflow = stack.enter_context(LoopbackServer("MLflow", app, home, settings, mlflow_port))
        for server in filter(None, (prefect, mlflow)):
            server.wait()
        if prefect:
            prefect_url = prefect.address
        else:
            from prefect.settings import PREFECT_UI_URL

            prefect_url = _without_password(PREFECT_UI_URL.value())
        mlflow_url = mlflow.address if mlflow else _without_password(registry.uri).rstrip("/")
        yield Pages(
            prefect_url, prefect.auth if prefect else None, f"{mlflow_url}/#/models/{registry.name}", mlflow_auth
        )
