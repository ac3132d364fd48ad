"""Make, preview or undo an edit."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from cbmflow import files
from cbmflow.app.launch import call
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import THUMBNAIL_FROM, signature
from cbmflow.data.listing import printable
from cbmflow.editing.request import EditRequest, check_record, entries_for, pending
from cbmflow.edits import Act
from cbmflow.errors import UserError
from cbmflow.runtime import prefect_server
from cbmflow.stores import edit_log, git
from cbmflow.stores.layout import LEDGER
from cbmflow.stores.workspace import Workspace, as_model_folder

if TYPE_CHECKING:
    from cbmflow.results import EditResult


def edit(
    workspace: Workspace, request: EditRequest, model: str, reason: str, by: str | None, dry_run: bool, photos: bool
) -> EditResult:
    prefect_server.check()
    if as_model_folder(model):
        raise UserError("An edit needs a model's training data, which a folder lacks. Give a version or an alias.")
    check_record(reason, by)
    copy_of = _copy_in_data(workspace, request.image) if request.image else None
    from cbmflow.model_folder import ModelFolder
    from cbmflow.stores.mlflow.registry import Registry

    registry = Registry.of(workspace.require())
    with workspace.locked(), tempfile.TemporaryDirectory() as scratch:
        with registry.download(number := registry.resolve(model)) as folder:
            changed = entries_for(request, edit_log.read(workspace.root), ModelFolder.read(folder), copy_of)
        # A copy, as the file may change meanwhile.
        image = request.image and shutil.copyfile(request.image, Path(scratch, str(changed[0].sha256)))
        act = Act(reason=printable(reason), by=printable(by or git.person(workspace.root)))
        with prefect_server.started(workspace) as embedded:
            from cbmflow.flows.edit import Change, edit

            change = Change(changed, act, image)
            return call(workspace, embedded, edit, number, change, dry_run, photos)


def learn_from_review(workspace: Workspace, model: str, by: str | None) -> EditResult:
    """Train a version again on its own data, with the answers and edits that were saved on the review page."""
    prefect_server.check()
    check_record("", by)
    with workspace.locked(wait=True), prefect_server.started(workspace) as embedded:
        from cbmflow.flows.edit import Change, edit
        from cbmflow.stores.mlflow.registry import Registry

        act = Act(by=printable(by or git.person(workspace.root)))
        change = Change(pending(edit_log.read(workspace.root)), act, from_review=True)
        return call(workspace, embedded, edit, Registry.of(workspace).resolve(model), change, False, True)


def _copy_in_data(workspace: Workspace, image: Path) -> str | None:
    """The content hash of the same picture, if the data has it saved in another way."""
    small, sha256 = signature(decode(image, THUMBNAIL_FROM)), files.file_sha256(image)
    ledger, similar = Ledger.read(workspace.root / LEDGER), workspace.params_file().params().data.copies == "similar"
    if sha256 in ledger.entries:
        return None
    details = Details(workspace.cache, lambda wanted: image if wanted == sha256 else workspace.snapshot.file(wanted))
    return group_copies({sha256: small}, ledger, details, similar)[1].get(sha256)
