"""Registering a model without a training."""

from pathlib import Path

from cbmflow.model_folder import ModelFolder
from cbmflow.stores.mlflow.registry import NewVersion
from cbmflow.stores.workspace import Workspace


def workspace_in(folder):
    workspace = Workspace.at(folder / "workspace")
    workspace.create()
    return workspace


def register_champion_of(cli, registry):
    """Of a workspace with one version. Returns the new version's number."""
    (card,) = cli.root.glob(".cbmflow/mlflow/artifacts/**/model.json")
    return registry.register(
        NewVersion("key", ModelFolder.read(card.parent), {}, {}, {}, {}, {"note.txt": Path(__file__)}, 0)
    )
