"""Train a recorded version again."""

import os
import shutil
import sys
from pathlib import Path

from cbmflow.app.run import run
from cbmflow.data.addresses import is_url
from cbmflow.encoders.own import FROM_MODEL
from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.params import ParamsFile
from cbmflow.results import RunResult
from cbmflow.runtime import prefect_server, webhook
from cbmflow.stores import migrations, recipes
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.recipes import Recipe
from cbmflow.stores.workspace import Workspace


def rebuild(workspace: Workspace, recipe: Recipe, folder: Path, remote_name: str | None) -> RunResult:
    """Make a version again in a workspace of its own, which no other registry or webhook hears of."""
    prefect_server.check()
    target = Workspace.at(folder)
    if target.root.exists() and (not target.root.is_dir() or any(target.root.iterdir())):
        raise UserError(f"{target.root} is not empty. Name a new folder to rebuild the version in.")
    if (data := workspace.params_file().params().data.path) and not is_url(data):
        target.check_apart_from(workspace.path_of(data))
    recipes.restore(workspace, recipe, remote_name, target)
    file = target.params_file()
    file.tree = migrations.recorded_settings(recipe.params)
    file.assign(["runner=local", "promotion.review=false"])
    if not file.params().backbone.is_stock:
        _bring_backbone(workspace, recipe, target, file)
    target.save(file)
    for name in ("MLFLOW_TRACKING_URI", webhook.VARIABLE):
        os.environ.pop(name, None)
    return run(target, snapshot=True)


def _bring_backbone(workspace: Workspace, recipe: Recipe, target: Workspace, file: ParamsFile) -> None:
    """The user's files may have changed since, so the registry's copy comes first."""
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
