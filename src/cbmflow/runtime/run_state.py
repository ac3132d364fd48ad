"""Flows that take a `RunContext`, and what Prefect's pages show of them: the log, a summary, and how each ended."""

import functools
import json
import pkgutil
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.artifacts import create_markdown_artifact
from prefect.exceptions import PrefectException
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.states import Completed, Crashed, State

from cbmflow import files
from cbmflow.errors import describe, naming_a_full_disk
from cbmflow.logs import log
from cbmflow.results import AuditResult, EditResult, RunResult
from cbmflow.runtime.cluster import cluster_for
from cbmflow.runtime.context import RunContext
from cbmflow.stores.duckdb import SHARDS

P = ParamSpec("P")
R = TypeVar("R")
_RUNNING = "running.json"


class PipelineFlow(Flow[P, R]):
    def __init__(self, fn: Callable[P, R], name: str, results: Path | None = None) -> None:
        # Prefect stores a failed run's exception in any case. A pickle of one could hold a request, and so a key.
        storing: dict[str, Any] = {"persist_result": False, "result_serializer": "json", "result_storage": results}
        super().__init__(fn, name, validate_parameters=False, **storing)

    def storing_in(self, results: Path) -> "PipelineFlow[P, R]":
        """With its own result storage, which its steps inherit, and which comes before any default one."""
        return PipelineFlow(self.fn, self.name, results)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Prefect's server is told only of plain arguments. The others may be large, or private."""
        return {name: value for name, value in parameters.items() if isinstance(value, str | int)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A Dask worker is sent the flow with each task, and has the same code."""
        return pkgutil.resolve_name, (f"{self.fn.__module__}:{self.fn.__name__}",)


def main_flow(name: str) -> Callable[[Callable[P, R]], PipelineFlow[P, R]]:
    """For the holder of the workspace's lock, which therefore knows that any earlier run is over."""
    return partial(_flow, name, partial(_whole_run, name=name))


def subflow(name: str) -> Callable[[Callable[P, R]], PipelineFlow[P, R]]:
    return partial(_flow, name, _noted)


def _flow(name: str, around: Callable[[RunContext], Any], function: Callable[..., R]) -> PipelineFlow[Any, R]:
    @functools.wraps(function)
    def wrapped(run: RunContext, *args: Any, **kwargs: Any) -> R:
        with around(run):
            return function(run, *args, **kwargs)

    return PipelineFlow(wrapped, name)


@contextmanager
def _noted(run: RunContext) -> Iterator[None]:
    """So that the next run can close this flow run, if its process is killed."""
    run.flow_runs.append(str(flow_run.id))
    files.write(run.workspace.private / _RUNNING, files.json_bytes({str(run.workspace.root): run.flow_runs}))
    yield


@contextmanager
def _whole_run(run: RunContext, name: str) -> Iterator[None]:
    workspace, handler = run.workspace, APILogHandler()
    log.addHandler(handler)
    try:
        with naming_a_full_disk(workspace.root):
            with suppress(FileNotFoundError, ValueError, KeyError):
                for killed in json.loads((workspace.private / _RUNNING).read_bytes())[str(workspace.root)]:
                    mark_killed(UUID(killed))
            with _noted(run), cluster_for(workspace) as run.cluster:
                yield
            if any(workspace.pending.glob(SHARDS)):
                run.database.load_shards()
    except Exception as error:
        with suppress(PrefectException, httpx.HTTPError):
            _show(name, f"Failed. {describe(error)}")
        raise
    finally:
        log.removeHandler(handler)
        (workspace.private / _RUNNING).unlink(missing_ok=True)


def completed(state: str, result: RunResult | AuditResult | EditResult, message: str | None = None) -> State:
    _show(str(flow_run.flow_name), result.summary())
    return Completed(name=state.capitalize(), message=message or result.headline(), data=result)


def _show(key: str, summary: str) -> None:
    """Indented, so that no class or file name is read as Markdown."""
    lines = [
        part for line in summary.splitlines() for part in textwrap.wrap(line, 88, subsequent_indent=" " * 12) or [""]
    ]
    create_markdown_artifact("\n".join(f"    {line}" for line in lines), key)


def mark_killed(run: UUID) -> None:
    with suppress(PrefectException, httpx.HTTPError), get_client(sync_client=True) as client:
        if (state := client.read_flow_run(run).state) and not state.is_final():
            client.set_flow_run_state(run, Crashed(message="Its process was killed."), force=True)
