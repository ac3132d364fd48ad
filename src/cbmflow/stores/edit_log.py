"""``edits.yaml``, and the images that its corrections were made on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from cbmflow import files
from cbmflow.edits import Edit, in_force
from cbmflow.errors import UserError, check_format
from cbmflow.params import render
from cbmflow.stores import dvc
from cbmflow.stores.layout import EDIT_IMAGES, EDITS
from cbmflow.stores.workspace import Workspace

FORMAT = 2
"""It adds renames. A file without any stays at 1."""
_EMPTY = "# Every run applies these. Take one back with: cbmflow edit --undo ID\nformat: 1\nedits:\n"


def _tree(path: Path) -> Any:
    try:
        tree = YAML().load(path.read_bytes() if path.exists() else _EMPTY) or YAML().load(_EMPTY)
    except (YAMLError, ValueError) as error:  # an impossible date is a ValueError
        raise UserError(f"{path} is not valid YAML. Correct it and run again.\n{error}") from None
    if not isinstance(tree, dict) or set(tree) != {"format", "edits"}:
        raise UserError(f"{path} must have the keys 'format' and 'edits', and no other. Correct it, or move it away.")
    check_format(tree["format"], FORMAT, str(path))
    tree["edits"] = tree["edits"] or []
    return tree


def read(folder: Path) -> list[Edit]:
    """Oldest first, the undone ones too."""
    path = folder / EDITS
    try:
        edits = TypeAdapter(list[Edit]).validate_python(_tree(path)["edits"])
    except ValidationError as error:
        problem = error.errors()[0]
        place = ", ".join(f"entry {part + 1}" if isinstance(part, int) else f"'{part}'" for part in problem["loc"])
        raise UserError(f"In {path}, {place or 'edits'}: {problem['msg']}. Correct it and run again.") from None
    if len({edit.id for edit in edits}) < len(edits):
        raise UserError(f"Two edits in {path} have the same id. Give each its own.")
    return edits


def _plain(edit: Edit) -> dict[str, Any]:
    return edit.model_dump(mode="json", exclude_defaults=True)


def as_bytes(edits: Sequence[Edit]) -> bytes:
    return _rendered(YAML().load(_EMPTY) | {"edits": list(map(_plain, edits))})


def _rendered(tree: Any) -> bytes:
    if any(entry["kind"] == "rename" for entry in tree["edits"]):
        tree["format"] = FORMAT
    return render(tree)


def save(workspace: Workspace, changed: Sequence[Edit]) -> None:
    """Add these edits, or record their effect or undoing. The user's comments stay."""
    tree = _tree(workspace.root / EDITS)
    listed = {int(entry["id"]): entry for entry in tree["edits"]}
    for edit in changed:
        if edit.id in listed:
            act = "undone" if edit.undone else "made"
            listed[edit.id][act] = _plain(edit)[act]
        else:
            tree["edits"].append(_plain(edit))
    files.write(workspace.root / EDITS, _rendered(tree))


def keep_image(workspace: Workspace, data: bytes) -> None:
    """In DVC and out of git, like the user's other images. A retrain needs it even once it has left the data."""
    path = workspace.root / EDIT_IMAGES / files.sha256(data)
    files.write(path.with_name(".gitignore"), b"*\n!*.dvc\n!.gitignore\n")
    files.write(path, data)
    out = {"md5": dvc.keep(workspace.root, path), "size": len(data), "hash": "md5", "path": path.name}
    files.write(path.with_suffix(".dvc"), render({"outs": [out]}))


def images(workspace: Workspace, edits: Sequence[Edit]) -> dict[str, Path]:
    """Those that are at hand, by content hash."""
    paths = (workspace.root / EDIT_IMAGES / str(edit.sha256) for edit in in_force(edits, "correct"))
    return {path.name: path for path in paths if path.is_file() and files.file_sha256(path) == path.name}
