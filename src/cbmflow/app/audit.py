"""Audit a registered model or a model folder."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from cbmflow.app.launch import call
from cbmflow.data.addresses import is_url
from cbmflow.data.unpacked import is_packed
from cbmflow.errors import UserError
from cbmflow.runtime import prefect_server
from cbmflow.runtime.inputs import new_images
from cbmflow.stores.workspace import Workspace, as_model_folder

if TYPE_CHECKING:
    from cbmflow.results import AuditResult


def audit(workspace: Workspace, data: str | None, model: str, photos: bool) -> AuditResult:
    prefect_server.check()
    file = workspace.params_file()
    params, origin, listing = file.params(), None, None
    if not as_model_folder(model):
        workspace.require()
    elif not data:
        raise UserError("A model folder has no test split. Give images to audit it on, as in: cbmflow audit photos")
    if data:
        origin = workspace.origin_of(data) if is_url(data) else Path(data).expanduser().resolve()
    with ExitStack() as stack:
        if origin and not is_packed(origin):
            listing = stack.enter_context(new_images(workspace, origin, params.data))
        if not workspace.exists:  # only the settings and the report are kept
            if params.data.names:
                file.set("data.names", str(workspace.path_of(params.data.names)))
            workspace = Workspace(Path(tempfile.mkdtemp(prefix="cbmflow-")))
            workspace.save(file)
            stack.callback(shutil.rmtree, workspace.private, ignore_errors=True)
        elif origin:
            workspace.check_apart_from(origin)
        stack.enter_context(workspace.locked())
        embedded = stack.enter_context(prefect_server.started(workspace))
        if origin and not listing:
            listing = stack.enter_context(new_images(workspace, origin, params.data))
        from cbmflow.flows.audit import audit

        return call(workspace, embedded, audit, listing, model, photos)
