"""Settings as a caller gives them."""

from collections.abc import Sequence
from pathlib import Path

from cbmflow.data.addresses import is_url
from cbmflow.errors import UserError
from cbmflow.params import ParamsFile, paths_among
from cbmflow.stores.workspace import Workspace


def assigned_keys(assignments: Sequence[str]) -> set[str]:
    return {assignment.partition("=")[0].strip() for assignment in assignments}


def settings(workspace: Workspace, data: str | None, assignments: Sequence[str]) -> ParamsFile:
    """The workspace's settings with those of a command line applied, not yet saved."""
    file = workspace.params_file()
    file.assign(assignments)
    for key, value in paths_among(file.params().flat()).items():
        if key not in assigned_keys(assignments):
            continue
        if is_url(value):
            if key != "data.path":
                raise UserError(f"{key} takes a file, not an address. Download the file, and give its path.")
        elif Path(value).exists() or not workspace.path_of(value).exists():
            file.set(key, workspace.setting_for(Path(value)))
    library, _, model = file.params().backbone.model.partition(":")
    if "backbone.model" in assigned_keys(assignments) and library in ("hf", "cbmflow") and Path(model).is_dir():
        file.set("backbone.model", f"{library}:{workspace.setting_for(Path(model))}")
    if data is not None:
        file.set("data.path", workspace.data_setting(data))
    return file
