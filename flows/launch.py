"""Start a run or an audit: check what can be checked, save the settings, and run the flow against its server."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmflow import files
from cbmflow.concepts import remote
from cbmflow.data.incoming import list_incoming
from cbmflow.encoders.spec import resolve
from cbmflow.errors import UserError
from cbmflow.flows import server
from cbmflow.flows.inputs import Inputs, assigned_keys, gather, settings
from cbmflow.stores.workspace import Workspace, as_model_folder

if TYPE_CHECKING:
    from cbmflow.flows.audit import AuditOutcome
    from cbmflow.flows.train import Outcome


def init(workspace: Workspace, data: Path | None) -> None:
    file = settings(workspace, data, [])
    gather(workspace, file.params())
    with workspace.locked():
        files.write(file.path, file.render())
        workspace.commit("Set up the cbmflow workspace")


def run(workspace: Workspace, data: Path | None = None, assignments: Sequence[str] = ()) -> Outcome:
    file = settings(workspace, data, assignments)
    inputs = gather(workspace, file.params())
    with _serving(workspace) as embedded:
        _try_llm(workspace, inputs, "llm.model" in assigned_keys(assignments))
        if data or assignments or not file.path.exists():
            # A name that is not a model must not be saved.
            for key in {"backbone.model", "teacher.model"} & assigned_keys(assignments):
                resolve(inputs.params.flat()[key], key)
            files.write(file.path, file.render())

        from cbmflow.flows.train import train

        return _call(workspace, embedded, train)


def audit(workspace: Workspace, data: Path | None, model: str, photos: bool) -> AuditOutcome:
    file = workspace.params_file()
    params = file.params()
    if not as_model_folder(model):
        workspace.require()
    elif not data:
        raise UserError("A model folder has no test split. Give images to audit it on, as in: cbmflow audit photos")
    if data:
        data = data.expanduser().resolve()
        list_incoming(data, params.data.label)
    with ExitStack() as stack:
        if not workspace.exists:  # only the settings and the report are kept
            workspace = Workspace(Path(tempfile.mkdtemp(prefix="cbmflow-")))
            files.write(workspace.params_file().path, file.render())
            stack.callback(shutil.rmtree, workspace.private, ignore_errors=True)
        elif data:
            workspace.check_apart_from(data)
        embedded = stack.enter_context(_serving(workspace))
        from cbmflow.flows.audit import audit

        return _call(workspace, embedded, audit, data and str(data), model, photos)


@contextmanager
def _serving(workspace: Workspace) -> Iterator[server.EmbeddedServer | None]:
    home = workspace.private / "prefect"
    with workspace.locked(), server.started(home) as embedded:
        if embedded:
            os.environ.setdefault("PREFECT_HOME", str(home))
        yield embedded


def _call(workspace: Workspace, embedded: server.EmbeddedServer | None, flow: Any, *arguments: Any) -> Any:
    from cbmflow.tasks.cache import journal

    with server.connected(embedded, workspace.cache / "results"), journal() as tasks:
        state = flow(str(workspace.root), *arguments, return_state=True)
    if embedded:
        embedded.wait_for_records(str(state.state_details.flow_run_id), len(tasks.runs))
    return state.result()


def _try_llm(workspace: Workspace, inputs: Inputs, newly_named: bool) -> None:
    params = inputs.params
    if inputs.concepts:
        return
    if remote.configured():
        from cbmflow.tasks.concepts import try_server

        try_server(workspace, inputs.listing.classes, remote.RemoteLlm(params.llm), params.concepts, params.seed)
    elif newly_named:
        from cbmflow.concepts.embedded import EmbeddedLlm

        EmbeddedLlm(params.llm.model).tokenizer()
