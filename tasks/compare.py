"""Set a new version beside the champion: the gate's ruling, and what changed."""

from typing import Any

from cbmflow.audit import changes, gate
from cbmflow.audit.gate import Ruling
from cbmflow.audit.versions import Version
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit
from cbmflow.files import digest, json_bytes
from cbmflow.model import read_folder
from cbmflow.params import Params, PromotionParams
from cbmflow.stores.shelf import Shelf
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.head import Stored

_LISTED = 500


def challenger(
    workspace: Workspace,
    key: str,
    number: int | None,
    model: Stored,
    dataset: Dataset,
    params: Params,
    shortcuts: File,
    edits: list[Edit],
    pool: str,
) -> Version:
    flat, found = params.flat(), shortcuts.read(workspace, dict[str, Any])["found"]
    return Version(
        digest(key, flat), number, read_folder(workspace.root / model.folder), dataset, flat, found, edits, pool
    )


@step("gate")
def judge(
    workspace: Workspace,
    new: Version,
    champion: Version | None,
    best: Version | None,
    params: PromotionParams,
    shelf: Shelf,
) -> Ruling:
    return gate.judge(new, champion, best, shelf.features, params)


@step("changes")
def describe_changes(workspace: Workspace, old: Version, new: Version, shelf: Shelf) -> File:
    return File.store(workspace, "changes.json", json_bytes(changes.compare(old, new, shelf.features, _LISTED)))
