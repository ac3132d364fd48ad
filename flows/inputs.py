"""What a run starts from. Everything here is quick, and refuses bad input before any model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cbmflow.concepts import filters
from cbmflow.concepts.sources import Concept, read_file
from cbmflow.data.dataset import Dataset
from cbmflow.data.listing import Listing
from cbmflow.data.sample import draw_sample
from cbmflow.data.sources import list_data
from cbmflow.errors import UserError
from cbmflow.params import Params, ParamsFile
from cbmflow.stores.workspace import Workspace


@dataclass(frozen=True)
class Inputs:
    params: Params
    listing: Listing
    concepts: list[Concept] | None
    """From concepts.file."""


def assigned_keys(assignments: Sequence[str]) -> set[str]:
    return {assignment.partition("=")[0].strip() for assignment in assignments}


def settings(workspace: Workspace, data: Path | None, assignments: Sequence[str]) -> ParamsFile:
    """The workspace's settings with those of a command line applied, not yet saved."""
    file = workspace.params_file()
    file.assign(assignments)
    # A path on the command line is meant from the current folder; in params.yaml it is read from the workspace.
    for key in assigned_keys(assignments) & {"data.path", "concepts.file"}:
        if (value := file.params().flat()[key]) and (Path(value).exists() or not workspace.path_of(value).exists()):
            file.set(key, workspace.setting_for(Path(value)))
    if data is not None:
        file.set("data.path", workspace.setting_for(data))
    return file


def gather(workspace: Workspace, params: Params) -> Inputs:
    """List the data and read the concept file. The workspace is made only once the user's data has passed."""
    concepts = read_file(workspace.path_of(params.concepts.file)) if params.concepts.file else None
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
        data = workspace.path_of(params.data.path)
        workspace.check_apart_from(data)
        listing = list_data(data, params.data.label)
    if concepts:
        filters.survivors(concepts, filters.by_wording(concepts, listing.classes, params.filters))
    workspace.create()
    return Inputs(params, listing, concepts)


def _sample(workspace: Workspace) -> Path:
    folder = workspace.private / "sample"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        draw_sample(partial)
        partial.rename(folder)
    return folder
