"""Run a flow against its Prefect server, from a shell or from Python."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cbmflow import logs
from cbmflow.runtime import prefect_server
from cbmflow.stores.workspace import Workspace


@contextmanager
def from_python(root: str | Path) -> Iterator[Workspace]:
    """A notebook's event loop is hidden for the block, which stops it anyway. Prefect would answer with coroutines."""
    logs.quieten_libraries()
    if not logs.log.handlers:
        logs.log.addHandler(logging.StreamHandler())
        logs.log.propagate = False
    logs.log.setLevel(logs.log.level or logging.INFO)
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield Workspace.at(root)
    finally:
        asyncio._set_running_loop(loop)


def call(workspace: Workspace, embedded: prefect_server.EmbeddedServer | None, flow: Any, *arguments: Any) -> Any:
    """The caller holds the workspace's lock."""
    from cbmflow.runtime.context import RunContext

    with prefect_server.connected(embedded, workspace.results):
        state = flow.storing_in(workspace.results)(run := RunContext(workspace), *arguments, return_state=True)
    if embedded:  # each subflow is a task run too
        embedded.wait_for_records(run.flow_runs, len(run.step_runs) + len(run.flow_runs[1:]))
    return state.result()
