"""Start a run: check what can be checked, save the settings, and run the flow against its server."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbmflow import files
from cbmflow.concepts import remote
from cbmflow.encoders.spec import resolve
from cbmflow.flows import server
from cbmflow.flows.inputs import Inputs, gather, settings
from cbmflow.stores.workspace import Workspace


def init(workspace: Workspace, data: Path | None) -> None:
    file = settings(workspace, data, [])
    gather(workspace, file.params())
    with workspace.locked():
        files.write(file.path, file.render())
        workspace.commit("Set up the cbmflow workspace")


def run(workspace: Workspace, data: Path | None = None, assignments: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the flow's outcome, with the steps that were `computed` and the `seconds` that each took."""
    file = settings(workspace, data, assignments)
    inputs = gather(workspace, file.params())
    home = workspace.private / "prefect"
    with workspace.locked(), server.started(home) as embedded:
        if embedded:
            os.environ.setdefault("PREFECT_HOME", str(home))
        _check_models(workspace, inputs)
        if data or assignments or not file.path.exists():
            files.write(file.path, file.render())

        from cbmflow.flows.train import train
        from cbmflow.tasks.cache import journal

        with server.connected(embedded, workspace.cache / "results"), journal() as runs:
            state = train(str(workspace.root), return_state=True)
        if embedded:
            embedded.wait_for_records(str(state.state_details.flow_run_id), len(runs))
        outcome = state.result()

    seconds: dict[str, float] = {}
    for task in runs:
        if not task.cached:
            seconds[task.step] = round(seconds.get(task.step, 0) + task.seconds, 2)
    return {**vars(outcome), "computed": list(seconds), "seconds": seconds}


def _check_models(workspace: Workspace, inputs: Inputs) -> None:
    params = inputs.params
    if not inputs.concepts and remote.configured():
        from cbmflow.tasks.concepts import try_server

        try_server(workspace, inputs.listing.classes, remote.RemoteLlm(params.llm), params.concepts, params.seed)
    resolve(params.backbone.model, "backbone.model")
    resolve(params.teacher.model, "teacher.model")
