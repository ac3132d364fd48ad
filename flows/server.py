"""The Prefect server of a run: the one at ``PREFECT_API_URL``, or one on loopback that lives as long as the run."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from cbmflow.errors import CbmflowError

_START_SECONDS = 300
_DRAIN_SECONDS = 10
_ENDED = ["COMPLETED", "FAILED", "CRASHED"]


class EmbeddedServer:
    """Starts at once and boots in the background, while the caller imports and checks other things."""

    def __init__(self, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.booted = home / "booted"
        if not self.booted.exists():  # a first start that was cut short leaves a database that never opens
            for leftover in home.glob("prefect.db*"):
                leftover.unlink()
        self.log = home / "server.log"
        # Any local user, and any page in a browser, can reach loopback.
        self.auth = f"cbmflow:{secrets.token_hex(16)}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "OPENAI_"))}
        settings = {
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_API_AUTH_STRING": self.auth,
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT__SERVER_FINAL": "1",
        }
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("server_process.py"))],
                cwd=home,
                env=inherited | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C must leave it up, to record that the run was interrupted
            )
        assert self.process.stdout
        self.url = f"http://127.0.0.1:{self.process.stdout.readline().decode().strip()}/api"

    def wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    self.booted.touch()
                    return
            time.sleep(0.1)
        raise CbmflowError(
            f"The Prefect server did not start; see {self.log}. Deleting {self.log.parent} loses only the history of "
            "runs, and mends a damaged database."
        )

    def wait_for_records(self, flow_run: str, count: int) -> None:
        """Task runs reach the database after they end. Give them the time, or the history has holes."""
        query = {"flow_runs": {"id": {"any_": [flow_run]}}, "task_runs": {"state": {"type": {"any_": _ENDED}}}}
        user, _, password = self.auth.partition(":")
        deadline = time.monotonic() + _DRAIN_SECONDS
        with suppress(httpx.HTTPError), httpx.Client(auth=(user, password), trust_env=False) as client:
            while client.post(f"{self.url}/task_runs/count", json=query).raise_for_status().json() < count:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.1)

    def stop(self) -> None:
        self.process.communicate()


@contextmanager
def started(home: Path) -> Iterator[EmbeddedServer | None]:
    if os.environ.get("PREFECT_API_URL"):
        yield None
        return
    server = EmbeddedServer(home)
    try:
        yield server
    finally:
        server.stop()


@contextmanager
def connected(server: EmbeddedServer | None, results: Path) -> Iterator[None]:
    """Send the flows in the block to `server`, or to ``PREFECT_API_URL``, and keep cached results in `results`."""
    from prefect import settings
    from prefect.client.orchestration import get_client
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
        if not server:
            with get_client(sync_client=True) as client:
                if client.api_healthcheck():
                    raise CbmflowError("No Prefect server answers at PREFECT_API_URL. Start it, or unset the variable.")
        try:
            yield
        finally:
            EventsWorker.drain_all(_DRAIN_SECONDS)
            APILogWorker.drain_all(_DRAIN_SECONDS)
