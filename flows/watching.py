"""What Prefect's pages show of a flow run beside its tasks: its log, its summary, and how it ended."""

import json
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx
from prefect import get_client
from prefect.artifacts import create_markdown_artifact
from prefect.exceptions import PrefectException
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Crashed

from cbmflow import files
from cbmflow.errors import describe, naming_a_full_disk
from cbmflow.logs import log
from cbmflow.stores.workspace import Workspace


def show(key: str, summary: str) -> None:
    """Indented, so that no class or file name is read as Markdown."""
    lines = [
        part for line in summary.splitlines() for part in textwrap.wrap(line, 88, subsequent_indent=" " * 12) or [""]
    ]
    create_markdown_artifact("\n".join(f"    {line}" for line in lines), key)


def mark_killed(run: UUID) -> None:
    with suppress(PrefectException, httpx.HTTPError), get_client(sync_client=True) as client:
        if (state := client.read_flow_run(run).state) and not state.is_final():
            client.set_flow_run_state(run, Crashed(message="Its process was killed."), force=True)


@contextmanager
def watched(workspace: Workspace, key: str) -> Iterator[None]:
    """For the holder of the workspace's lock, which therefore knows that any earlier run is over."""
    running, handler = workspace.private / "running.json", APILogHandler()
    log.addHandler(handler)
    try:
        with naming_a_full_disk(workspace.root):
            with suppress(FileNotFoundError, ValueError, KeyError):
                mark_killed(UUID(json.loads(running.read_bytes())[str(workspace.root)]))
            files.write(running, json.dumps({str(workspace.root): flow_run.id}).encode())
            yield
    except Exception as error:
        with suppress(PrefectException, httpx.HTTPError):
            show(key, f"Failed. {describe(error)}")
        raise
    finally:
        log.removeHandler(handler)
        running.unlink(missing_ok=True)
