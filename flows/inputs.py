"""What a run starts from. Everything here is quick, and refuses bad input before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from cbmflow.concepts import conceptnet, filters
from cbmflow.concepts.lists import matching, read_file
from cbmflow.concepts.names import check_meaningful
from cbmflow.concepts.sources import Concept
from cbmflow.data.addresses import check_url, is_url
from cbmflow.data.dataset import Dataset
from cbmflow.data.listing import Listing
from cbmflow.data.sample import draw_sample
from cbmflow.data.sources import list_data, opened
from cbmflow.data.unpacked import is_packed
from cbmflow.edits import in_force
from cbmflow.errors import UserError
from cbmflow.params import Params, ParamsFile, flatten
from cbmflow.stores import edit_log, versions
from cbmflow.stores.workspace import LEDGER, RAW_CONCEPTS, Workspace

_FROM_SNAPSHOT = "from-snapshot"


Source = Literal["live", "clone", "snapshot"]
"""Where the images come from: the user's data; the snapshot, for want of that data; or the snapshot on request."""


@dataclass(frozen=True)
class Inputs:
    params: Params
    classes: list[str]
    listing: Listing | None
    """None stands for the snapshot."""
    concepts: list[Concept] | None
    """From concepts.file."""
    recorded_pool: bool = False
    """Whether concepts/raw.json is used as it is."""

    @property
    def asks_llm(self) -> bool:
        """For the first round."""
        concepts = self.params.concepts
        return not self.recorded_pool and (concepts.with_llm or not (concepts.file or concepts.conceptnet))


def assigned_keys(assignments: Sequence[str]) -> set[str]:
    return {assignment.partition("=")[0].strip() for assignment in assignments}


def settings(workspace: Workspace, data: str | None, assignments: Sequence[str]) -> ParamsFile:
    """The workspace's settings with those of a command line applied, not yet saved."""
    file = workspace.params_file()
    file.assign(assignments)
    # A path on the command line is meant from the current folder; in params.yaml it is read from the workspace.
    for key in assigned_keys(assignments) & {
        "data.path",
        "data.names",
        "concepts.file",
        "concepts.conceptnet",
        "backbone.checkpoint",
    }:
        value = file.params().flat()[key]
        if value and is_url(value):
            if key != "data.path":
                raise UserError(f"{key} takes a file, not an address. Download the file, and give its path.")
        elif value and (Path(value).exists() or not workspace.path_of(value).exists()):
            file.set(key, workspace.setting_for(Path(value)))
    library, _, model = file.params().backbone.model.partition(":")
    if "backbone.model" in assigned_keys(assignments) and library in ("hf", "cbmflow") and Path(model).is_dir():
        file.set("backbone.model", f"{library}:{workspace.setting_for(Path(model))}")
    if data is not None:
        file.set("data.path", workspace.data_setting(data))
    return file


def _is_at_hand(workspace: Workspace, data: str) -> bool:
    return workspace.addresses.has(data) if is_url(data) else workspace.path_of(data).exists()


def lacking(data: str | None) -> str:
    """What a clone is without, in words."""
    return f"the private part of {data}" if data and is_url(data) else f"the data folder {data}"


def source_for(workspace: Workspace, params: Params) -> Source:
    """Only a clone that has never had the data goes without it. Anywhere else, its absence is a failure."""
    if not params.data.path or _is_at_hand(workspace, params.data.path) or not (workspace.root / "dvc.lock").exists():
        return "live"
    has_run = workspace.store.exists() or (workspace.private / "mlflow" / "artifacts").exists()
    return "clone" if not has_run or (workspace.private / _FROM_SNAPSHOT).exists() else "live"


def _from_snapshot(workspace: Workspace, params: Params, source: Source) -> Inputs:
    root = workspace.require().root
    if not all(path.exists() for path in (workspace.snapshot.manifest, root / LEDGER, root / RAW_CONCEPTS)):
        lacks = "the snapshot" if source == "snapshot" else f"both {lacking(params.data.path)} and the snapshot"
        raise UserError(f"{root} lacks {lacks}. Fetch it with: dvc pull")
    workspace.create()
    if not workspace.store.exists():
        (workspace.private / _FROM_SNAPSHOT).touch()
    classes = Dataset.model_validate_json(workspace.snapshot.manifest.read_bytes()).classes
    if source == "snapshot":
        return Inputs(params, classes, None, None, recorded_pool=True)
    named = [workspace.path_of(setting) for setting in (params.concepts.file, params.concepts.conceptnet) if setting]
    locked = Params().flat() | dict(flatten(versions.locked_stage((root / "dvc.lock").read_bytes())["params"]))
    same = all(
        value == locked[key] for key, value in params.flat().items() if key.startswith(("concepts.", "llm.model"))
    )
    if same and not (named and all(map(matching, named))):
        return Inputs(params, classes, None, None, recorded_pool=True)
    return Inputs(params, classes, None, _listed(workspace, params))


def _listed(workspace: Workspace, params: Params) -> list[Concept] | None:
    if params.concepts.conceptnet:
        conceptnet.check(workspace.path_of(params.concepts.conceptnet))
    return read_file(workspace.path_of(params.concepts.file)) if params.concepts.file else None


def check(workspace: Workspace, params: Params, source: Source = "live") -> Inputs:
    """`gather`, for a caller that does not hold the lock, and whose settings may not be saved yet."""
    if params.schedule.audit_data and is_url(params.schedule.audit_data):
        check_url(params.schedule.audit_data)
    if source != "live" or not params.data.path or not is_packed(workspace.origin_of(params.data.path)):
        return _inputs(workspace, params, source, ask=False)
    with workspace.locked():
        return _inputs(workspace, params, source, ask=True)


def check_names(workspace: Workspace, inputs: Inputs) -> None:
    concepts = inputs.params.concepts
    if inputs.asks_llm or (not inputs.recorded_pool and (concepts.conceptnet or concepts.second_round)):
        check_meaningful(inputs.classes, set(workspace.class_names(inputs.params.data).values()))


def gather(workspace: Workspace, params: Params, source: Source = "live", ask: bool = False) -> Inputs:
    """What a run starts from, with settings that are fit to be recorded.

    With `ask`, the server of an archive is asked whether it has a newer one.
    """
    workspace.hide_addresses()  # a person may have written one since the lock was taken
    tree = params.model_dump()
    workspace.addresses.hide(tree)
    return replace(_inputs(workspace, params, source, ask), params=Params.model_validate(tree))


def _inputs(workspace: Workspace, params: Params, source: Source, ask: bool) -> Inputs:
    """List the data and read the concept file. The workspace is made only once the user's data has passed."""
    if source != "live":
        return _from_snapshot(workspace, params, source)
    concepts = _listed(workspace, params)
    if params.data.path is None:
        manifest = workspace.snapshot.manifest
        if manifest.exists() and not Dataset.model_validate_json(manifest.read_bytes()).synthetic:
            raise UserError(
                f"{workspace.root} was trained on your images, but its params.yaml names no data.path. Give the "
                "folder, as in: cbmflow run photos"
            )
        workspace.create()
        listing = list_data(_sample(workspace))
    else:
        origin, names = workspace.origin_of(params.data.path), workspace.class_names(params.data)
        workspace.check_apart_from(origin)
        with opened(origin, params.data, workspace.unpacked("training"), ask) as (root, within):
            listing = list_data(root, params.data, names, within)
    edits = edit_log.read(workspace.root)
    if concepts and not (params.concepts.conceptnet or params.concepts.with_llm or in_force(edits, "add", "pin")):
        filters.survivors(concepts, filters.by_wording(concepts, listing.classes, params.filters))
    workspace.create()
    (workspace.private / _FROM_SNAPSHOT).unlink(missing_ok=True)
    return Inputs(params, listing.classes, listing, concepts)


def _sample(workspace: Workspace) -> Path:
    folder = workspace.private / "sample"
    with workspace.setting_up():
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            draw_sample(partial)
            partial.rename(folder)
    return folder
