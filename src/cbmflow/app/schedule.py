"""Serve a workspace's retraining and audit as Prefect deployments."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from filelock import FileLock, Timeout

from cbmflow import files
from cbmflow.data.addresses import is_url
from cbmflow.errors import CbmflowError, UserError
from cbmflow.params import Params, ParamsFile
from cbmflow.runtime import prefect_server
from cbmflow.runtime.inputs import check, check_names, source_for
from cbmflow.stores.workspace import Workspace


@dataclass(frozen=True)
class Deployment:
    name: str
    cron: str | None
    timezone: str


class Scheduler:
    def __init__(self, runner: Any, deployments: list[Deployment]) -> None:
        self._runner, self.deployments = runner, deployments

    def serve(self) -> None:
        """Until Ctrl-C or SIGTERM."""
        try:
            asyncio.run(self._runner.start())
        except Exception as error:
            raise CbmflowError(
                f"The schedule stopped, as it lost its Prefect server ({type(error).__name__}). Start it again."
            ) from error


def _cron(key: str, cron: str | None, timezone: str) -> Any:
    from prefect.client.schemas.schedules import CronSchedule

    try:
        CronSchedule(cron="0 0 * * *", timezone=timezone)
    except ValueError:
        raise UserError(f"'{timezone}' is no time zone. Write schedule.timezone as in Europe/Paris or UTC.") from None
    try:
        return [CronSchedule(cron=cron, timezone=timezone)] if cron else []
    except ValueError:
        raise UserError(
            f"'{cron}' is no cron expression. Write {key} as in '0 3 * * 1', for Mondays at 3:00."
        ) from None


def _checked(workspace: Workspace, changes: dict[str, str | None]) -> ParamsFile:
    file = workspace.require().params_file()
    for name, value in changes.items():
        if name == "audit_data" and value and not is_url(value):
            if not Path(value).expanduser().exists():
                raise UserError(f"{value} does not exist. Give a folder of images to audit the champion on.")
            value = workspace.setting_for(Path(value))
        if value is not None:
            file.set(f"schedule.{name}", value or None)
    params = file.params()
    if not params.schedule.cron:
        raise UserError("Say when to retrain, as in: cbmflow schedule --cron '0 3 * * 1'")
    if params.schedule.audit_data:
        workspace.check_apart_from(workspace.origin_of(params.schedule.audit_data, "schedule.audit_data"))
    if any(value is not None for value in changes.values()):  # a restart must come up even while the data is away
        check_names(workspace, check(workspace, params, source_for(workspace, params)))
    return file


@contextmanager
def start_schedule(workspace: Workspace, changes: dict[str, str | None]) -> Iterator[Scheduler]:
    """`changes` are to the settings under `schedule`, and are saved."""
    prefect_server.check()
    file = _checked(workspace, changes)
    lock = FileLock(workspace.private / "schedule.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise CbmflowError(f"A schedule is already running for {workspace.root}. Stop it first.") from None
    try:
        with prefect_server.started(workspace) as embedded:
            params = file.params()
            timezone, cron = params.schedule.timezone, params.schedule.cron
            audit_cron = params.schedule.audit_cron or (cron if params.schedule.audit_data else None)
            crons = _cron("--cron", cron, timezone), _cron("--audit-cron", audit_cron, timezone)
            workspace.save(file)
            with prefect_server.connected(embedded, workspace.results):
                yield _deploy(workspace, params, bool(embedded), crons)
    finally:
        lock.release()


def _deploy(workspace: Workspace, params: Params, embedded: bool, crons: Sequence[Any]) -> Scheduler:
    from prefect.runner import Runner

    from cbmflow.flows import scheduled

    os.environ[scheduled.WORKSPACE] = str(workspace.root)
    name = params.registry.name + ("" if embedded else f"-{_mark(workspace)}")
    # Not paused at the end, so that a tick which falls while the schedule is down is made up for.
    runner, deployed = Runner(limit=1, pause_on_shutdown=False, query_seconds=3), []
    for flow, schedules in zip((scheduled.retrain, scheduled.audit_champion), crons, strict=True):
        served = flow.with_options(result_storage=workspace.results)
        _close_killed(asyncio.run(runner.aadd_flow(served, name=name, schedules=schedules, tags=["cbmflow"])))
        deployed.append(
            Deployment(f"{flow.name}/{name}", schedules[0].cron if schedules else None, params.schedule.timezone)
        )
    return Scheduler(runner, deployed)


def _mark(workspace: Workspace) -> str:
    """Workspaces that share a server, and copies of one, must not take each other's runs."""
    if not (path := workspace.private / "id").exists():
        files.write(path, uuid4().hex.encode())
    return files.digest(path.read_text(), workspace.root)[:8]


def _close_killed(deployment: UUID) -> None:
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    from cbmflow.runtime.run_state import mark_killed

    begun = {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(begun)):
            mark_killed(run.id)
