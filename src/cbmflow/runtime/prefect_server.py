"""The Prefect server of a run: the one at ``PREFECT_API_URL``, or one on loopback that lives as long as the run."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from cbmflow.errors import CbmflowError, UserError
from cbmflow.runtime.loopback import LoopbackServer
from cbmflow.stores.workspace import Workspace

_DRAIN_SECONDS = 10
_ENDED = ["COMPLETED", "FAILED", "CRASHED"]


class EmbeddedServer(LoopbackServer):
    """Several may run on one `home`, as when a schedule, a manual run and the pages are all up."""

    health = "/api/health"

    def __init__(self, home: Path, pages: bool = False, port: int = 0) -> None:
        check_system()
        home.mkdir(parents=True, exist_ok=True)
        self._booted, self._booting = home / "booted", FileLock(home / "boot.lock")
        self._booting.acquire()
        if self._booted.exists():
            self._booting.release()
        else:  # a first start that was cut short leaves a database that never opens
            for leftover in home.glob("prefect.db*"):
                leftover.unlink()
        # Any local user, and any page in a browser, can reach loopback.
        self.auth = f"cbmflow:{secrets.token_hex(16)}"
        settings = {
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_API_AUTH_STRING": self.auth,
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_ENABLED": str(pages),
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "pages"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT__SERVER_FINAL": "1",
            # By default each event is a transaction, and a flow's own requests wait seconds behind them.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # a fraction counts as 0
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "500",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
        }
        super().__init__("Prefect", "cbmflow.runtime.prefect_app:create_app", home, settings, port)
        self.url = f"{self.address}/api"
        self.advice = f" Deleting {home} loses only the history of runs, and mends a damaged database."

    def wait(self) -> None:
        super().wait()
        self._booted.touch()
        self._booting.release()

    def wait_for_records(self, flow_runs: list[str], count: int) -> None:
        """Task runs reach the database after they end. Give them the time, or the history has holes."""
        query = {"flow_runs": {"id": {"any_": flow_runs}}, "task_runs": {"state": {"type": {"any_": _ENDED}}}}
        user, _, password = self.auth.partition(":")
        deadline = time.monotonic() + _DRAIN_SECONDS
        with suppress(httpx.HTTPError), httpx.Client(auth=(user, password), trust_env=False) as client:
            while client.post(f"{self.url}/task_runs/count", json=query).raise_for_status().json() < count:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.1)

    def stop(self) -> None:
        super().stop()
        self._booting.release()


def check_system() -> None:
    """A server of the user's own would not be enough: the store is replaced while it is open, which Windows forbids."""
    if sys.platform == "win32":
        raise UserError(
            "This command does not work on Windows, where cbmflow can neither start its Prefect server nor update its "
            "store. Install and run cbmflow inside WSL 2, or on Linux."
        )


def check() -> None:
    """Refuse at once, before anything is fetched or saved, if no flow could run."""
    check_system()
    if not (url := os.environ.get("PREFECT_API_URL")):
        return
    from prefect import get_client, settings

    with settings.temporary_settings({settings.PREFECT_API_URL: url}):
        try:
            with get_client(sync_client=True) as client:
                client.read_flows(limit=1)  # its health check asks for no password
        except Exception as error:  # whatever answers there may send anything
            if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
                raise UserError(_refusal()) from None
            raise CbmflowError(
                "No Prefect server answers at PREFECT_API_URL. Start it, check that the address is that of its API, "
                "as in http://127.0.0.1:4200/api, or unset the variable."
            ) from None


def _refusal() -> str:
    from prefect import settings

    if settings.PREFECT_API_AUTH_STRING.value():  # Prefect then sends no key
        cause = "refused the password in PREFECT_API_AUTH_STRING"
    elif settings.PREFECT_API_KEY.value():
        cause = "refused the key in PREFECT_API_KEY"
    else:
        cause = "wants a password or a key, and none is set"
    return (
        f"The Prefect server at PREFECT_API_URL {cause}. Set PREFECT_API_AUTH_STRING to its user:password or, for "
        "Prefect Cloud, only PREFECT_API_KEY. To use the embedded server instead, unset PREFECT_API_URL."
    )


@contextmanager
def started(workspace: Workspace) -> Iterator[EmbeddedServer | None]:
    if os.environ.get("PREFECT_API_URL"):
        yield None
        return
    with EmbeddedServer(home := workspace.private / "prefect") as server:
        os.environ.setdefault("PREFECT_HOME", str(home))
        yield server


@contextmanager
def connected(server: EmbeddedServer | None, results: Path) -> Iterator[None]:
    """Send the flows in the block to `server`, or to ``PREFECT_API_URL``, and keep cached results in `results`."""
    from prefect import settings
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    updates: dict[Any, Any] = {settings.PREFECT_LOCAL_STORAGE_PATH: results}
    if server:
        server.wait()
        # A proxy must not be handed requests for loopback.
        bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if "127.0.0.1" not in bypass and bypass != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{bypass},127.0.0.1".lstrip(",")
        updates |= {settings.PREFECT_API_AUTH_STRING: server.auth, settings.PREFECT_API_KEY: None}
    updates[settings.PREFECT_API_URL] = server.url if server else os.environ["PREFECT_API_URL"]
    with settings.temporary_settings(updates):
        try:
            yield
        finally:
            EventsWorker.drain_all(_DRAIN_SECONDS)
            APILogWorker.drain_all(_DRAIN_SECONDS)
