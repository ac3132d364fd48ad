"""The flows that a schedule fires, each in a process of its own."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any

from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.runtime import deployment
from prefect.states import Cancelled, Completed, State

from cbmflow import logs
from cbmflow.runtime import webhook
from cbmflow.runtime.inputs import new_images, source_for
from cbmflow.stores.workspace import Workspace

WORKSPACE = "CBMFLOW_SCHEDULED_WORKSPACE"
"""Not a parameter of the flows: runs that Prefect has queued would still name the old place of a moved workspace."""


def _end_with_scheduler() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _skip_overdue() -> None:
    """This run sees the data as it is now, so those that queued up behind it would find nothing new."""
    overdue = {
        "deployment_id": {"any_": [deployment.id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "next_scheduled_start_time": {"before_": datetime.now(UTC)},
    }
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(overdue)):
            client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="Another run took its place."), True)


@contextmanager
def _turn(what: str) -> Iterator[Workspace]:
    logs.to_standard_error()
    threading.Thread(target=_end_with_scheduler, daemon=True).start()
    workspace = Workspace.at(os.environ[WORKSPACE])
    logs.log.info("\n%s: starting the %s", datetime.now().astimezone().isoformat(" ", "seconds"), what)
    try:
        with webhook.posting_failure(workspace, what), workspace.require().locked(wait=True):
            _skip_overdue()
            yield workspace
    except Exception as error:
        logs.log.error("Error: %s", error)
        raise


def _crashed(flow: Any, flow_run: Any, state: State) -> None:
    """Called by the scheduler when the run's process has died, as for want of memory."""
    webhook.post(Workspace.at(os.environ[WORKSPACE]), "failed", f"A scheduled run crashed. {state.message}")


@flow(name="cbmflow-train", persist_result=False, result_serializer="json", on_crashed=[_crashed])
def retrain() -> State:
    """Retrain if the data or the settings have changed, and put the new model through the gate."""
    with _turn("retraining") as workspace:
        from cbmflow.flows.train import train
        from cbmflow.runtime.context import RunContext

        state = train.fn(RunContext(workspace), source_for(workspace, workspace.params_file().params()))
    logs.log.info("%s", state.message if state.name == "Unchanged" else state.result().summary())
    return Completed(name=state.name, message=state.message)


@flow(name="cbmflow-audit", persist_result=False, result_serializer="json", on_crashed=[_crashed])
def audit_champion() -> State:
    """Audit the champion on the images in schedule.audit_data, or else on its test split."""
    with _turn("audit") as workspace, ExitStack() as stack:
        from cbmflow.flows.audit import audit
        from cbmflow.runtime.context import RunContext

        params, listing = workspace.params_file().params(), None
        if data := params.schedule.audit_data:
            origin = workspace.origin_of(data, "schedule.audit_data")
            listing = stack.enter_context(new_images(workspace, origin, params.data))
        state = audit.fn(RunContext(workspace), listing)
    result = state.result()
    logs.log.info("%s", result.summary())
    if result.verdict.level == "critical" or any(finding.kind == "drift" for finding in result.findings):
        webhook.post(workspace, "audit", result.summary(), result.version)
    return Completed(name=state.name, message=state.message)
