"""Start a run or an audit: check what can be checked, save the settings, and run the flow against its server."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmflow.concepts import remote
from cbmflow.data.addresses import is_url
from cbmflow.data.decode import decode
from cbmflow.data.incoming import list_incoming
from cbmflow.data.listing import printable
from cbmflow.data.unpacked import is_packed, name_of
from cbmflow.edits import Act
from cbmflow.encoders.spec import resolve
from cbmflow.errors import UserError
from cbmflow.flows import server, webhook
from cbmflow.flows.inputs import Inputs, Source, assigned_keys, check, check_names, lacking, settings, source_for
from cbmflow.logs import log
from cbmflow.params import Params, ParamsFile, as_trained
from cbmflow.stores import git
from cbmflow.stores.workspace import Workspace, as_model_folder

if TYPE_CHECKING:
    from cbmflow.flows.outcomes import AuditOutcome, EditOutcome, Outcome
    from cbmflow.flows.wishes import Wishes
    from cbmflow.stores.recipes import Recipe

_LONGEST_REASON = 2000
"""MLflow limits the length of the tag that holds it."""


def init(workspace: Workspace, data: str | None, assignments: Sequence[str]) -> None:
    server.check_system()
    listing = check(workspace, settings(workspace, data, assignments).params()).listing
    for note in listing.notes if listing else ():
        log.warning("%s", note)
    with workspace.locked():
        workspace.save(settings(workspace, data, assignments))  # another command may have saved others meanwhile
        workspace.commit("Set up the cbmflow workspace")


def run(
    workspace: Workspace, data: str | None = None, assignments: Sequence[str] = (), snapshot: bool = False
) -> Outcome:
    with webhook.posting_failure(workspace, "run"):
        server.check()
        file, assigned = settings(workspace, data, assignments), assigned_keys(assignments)
        source = _source(workspace, file.params(), assigned | ({"data.path"} if data else set()), snapshot)
        inputs = check(workspace, file.params(), source)
        check_names(workspace, inputs)
        with _serving(workspace) as embedded:
            _try_llm(workspace, inputs, "llm.model" in assigned)
            if data or assignments or not file.path.exists():
                # A name that is not a model must not be saved.
                if "teacher.model" in assigned:
                    resolve(inputs.params.teacher.model, "teacher.model")
                if any(key.startswith("backbone.") for key in assigned - {"backbone.precision"}):
                    from cbmflow.encoders import own

                    own.check(inputs.params.backbone, workspace.root, len(inputs.classes))
                workspace.save(settings(workspace, data, assignments))

            from cbmflow.flows.train import train

            return _call(workspace, embedded, train, source, False)


def _source(workspace: Workspace, params: Params, assigned: set[str], snapshot: bool) -> Source:
    if snapshot:
        if ignored := sorted(key for key in assigned if key.startswith(("data.", "concepts.", "llm."))):
            raise UserError(f"--snapshot takes the data and concepts as recorded, so leave out {ignored[0]}.")
        return "snapshot"
    source = "live" if "data.path" in assigned else source_for(workspace, params)
    if source == "clone":
        log.info("This clone lacks %s, so it trains on the snapshot.", lacking(params.data.path))
    return source


def rebuild(workspace: Workspace, recipe: Recipe, folder: Path, remote_name: str | None) -> Outcome:
    """Make a version again in a workspace of its own, which no other registry or webhook hears of."""
    from cbmflow.stores import recipes

    server.check()
    target = Workspace.at(folder)
    if target.root.exists() and (not target.root.is_dir() or any(target.root.iterdir())):
        raise UserError(f"{target.root} is not empty. Name a new folder to rebuild the version in.")
    if (data := workspace.params_file().params().data.path) and not is_url(data):
        target.check_apart_from(workspace.path_of(data))
    recipes.restore(workspace, recipe, remote_name, target)
    file = target.params_file()
    file.tree = as_trained(recipe.params)
    file.assign(["runner=local", "promotion.review=false"])
    if not file.params().backbone.is_stock:
        _bring_backbone(workspace, recipe, target, file)
    target.save(file)
    for name in ("MLFLOW_TRACKING_URI", webhook.VARIABLE):
        os.environ.pop(name, None)
    return run(target, snapshot=True)


def _bring_backbone(workspace: Workspace, recipe: Recipe, target: Workspace, file: ParamsFile) -> None:
    """The user's files may have changed since, so the registry's copy comes first."""
    from cbmflow.encoders.own import FROM_MODEL
    from cbmflow.stores.registry import Registry

    params = file.params()
    registry = Registry(workspace, params.registry.name)
    if numbers := [entry.version for entry in registry.listed() if entry.tags.get("model_id") == recipe.model_id]:
        with registry.download(numbers[0]) as folder:
            shutil.copytree(folder, target.private / "original")
        file.assign([f"backbone.model={FROM_MODEL}.cbmflow/original", "backbone.checkpoint=", "backbone.layer="])
        return
    log.warning("The registry lacks this version, so its backbone is read from your files as they are now.")
    library, _, model = params.backbone.model.partition(":")
    sys.path.append(str(workspace.root))  # for a factory's module
    if library in ("hf", "cbmflow") and workspace.path_of(model).is_dir():
        file.set("backbone.model", f"{library}:{workspace.path_of(model)}")
    if params.backbone.checkpoint:
        file.set("backbone.checkpoint", str(workspace.path_of(params.backbone.checkpoint)))


def audit(workspace: Workspace, data: str | None, model: str, photos: bool) -> AuditOutcome:
    server.check()
    file = workspace.params_file()
    params = file.params()
    if not as_model_folder(model):
        workspace.require()
    elif not data:
        raise UserError("A model folder has no test split. Give images to audit it on, as in: cbmflow audit photos")
    origin = None
    if data:
        origin = workspace.origin_of(data) if is_url(data) else Path(data).expanduser().resolve()
    if isinstance(origin, Path) and not is_packed(origin):
        list_incoming(origin, params.data)
    with ExitStack() as stack:
        if not workspace.exists:  # only the settings and the report are kept
            if params.data.names:
                file.set("data.names", str(workspace.path_of(params.data.names)))
            workspace = Workspace(Path(tempfile.mkdtemp(prefix="cbmflow-")))
            workspace.save(file)
            stack.callback(shutil.rmtree, workspace.private, ignore_errors=True)
        elif origin:
            workspace.check_apart_from(origin)
        embedded = stack.enter_context(_serving(workspace))
        from cbmflow.flows.audit import audit

        if origin and is_packed(origin):  # here, as Prefect records a flow's arguments
            workspace.unpacked("audit").update(origin)
            return _call(workspace, embedded, audit, name_of(origin), model, photos, True)
        return _call(workspace, embedded, audit, origin and str(origin), model, photos)


def edit(
    workspace: Workspace, wishes: Wishes, model: str, reason: str, by: str | None, dry_run: bool, photos: bool
) -> EditOutcome:
    from cbmflow.flows.wishes import changes
    from cbmflow.stores.registry import Registry

    server.check()
    if as_model_folder(model):
        raise UserError("An edit needs a model's training data, which a folder lacks. Give a version or an alias.")
    if len(reason) + len(by or "") > _LONGEST_REASON:
        raise UserError(f"--reason is over {_LONGEST_REASON} characters. Shorten it.")
    if wishes.image:
        decode(wishes.image, least_side=1)
    registry = Registry(workspace.require(), workspace.params_file().params().registry.name)
    with workspace.locked(), tempfile.TemporaryDirectory() as scratch:
        number = registry.resolve(model)
        with registry.download(number) as folder:
            changed = changes(workspace, wishes, folder)
        # A copy, as the file may change meanwhile.
        image = wishes.image and str(shutil.copyfile(wishes.image, Path(scratch, str(changed[0].sha256))))
        act = Act(reason=printable(reason), by=printable(by or git.person(workspace.root)))
        with server.started(workspace) as embedded:
            from cbmflow.flows.edit import edit

            return _call(workspace, embedded, edit, number, changed, image, act, dry_run, photos)


@contextmanager
def _serving(workspace: Workspace) -> Iterator[server.EmbeddedServer | None]:
    with workspace.locked(), server.started(workspace) as embedded:
        yield embedded


def _call(workspace: Workspace, embedded: server.EmbeddedServer | None, flow: Any, *arguments: Any) -> Any:
    from cbmflow.tasks.cache import journal

    with server.connected(embedded, workspace.results), journal() as tasks:
        state = server.storing_in(workspace, flow)(str(workspace.root), *arguments, return_state=True)
    if embedded:
        embedded.wait_for_records(str(state.state_details.flow_run_id), len(tasks.runs))
    return state.result()


def _try_llm(workspace: Workspace, inputs: Inputs, newly_named: bool) -> None:
    params = inputs.params
    if not inputs.asks_llm:
        return
    if remote.configured():
        from cbmflow.tasks.concepts import try_server

        try_server(workspace, inputs.classes, remote.RemoteLlm(params.llm), params.concepts, params.seed)
    elif newly_named:
        from cbmflow.concepts.embedded import EmbeddedLlm

        EmbeddedLlm(params.llm.model).tokenizer()
