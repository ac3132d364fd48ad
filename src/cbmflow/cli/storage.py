"""``cbmflow push``, ``rebuild`` and ``gc``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, to_type
from cbmflow.logs import log

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

_remote = click.option("--remote", help="A DVC remote.  [default: DVC's default one]")


@command
@_remote
def push(workspace: Workspace, remote: str | None) -> Output:
    """Upload the images and concept sets of every version to your DVC remote."""
    from cbmflow.stores import recipes

    pushed = recipes.push(workspace, remote)
    lines = [f"Uploaded {pushed.files} files. The remote has all that {len(pushed.versions)} version(s) need."]
    if pushed.incomplete:
        lines.append(f"Neither it nor this workspace has all the data of {', '.join(pushed.incomplete)}.")
    return Output(pushed, "\n".join(lines))


@command
@click.argument("version")
@click.argument("folder", type=click.Path(path_type=Path))
@_remote
def rebuild(workspace: Workspace, version: str, folder: Path, remote: str | None) -> Output:
    """Train VERSION again from its recorded data, concepts and settings, in a new workspace at FOLDER."""
    from cbmflow.app.rebuild import rebuild
    from cbmflow.stores import recipes

    recipe = recipes.find(workspace, version)
    result = rebuild(workspace, recipe, folder, remote)
    same = result.model_id == recipe.model_id
    verdict = "It is the same model, to the last bit."
    if not same:
        verdict = (
            "Its weights differ from the original's, as they may on other hardware or with another release. It scores "
            f"{result.accuracy:.1%}, and the original {recipe.accuracy:.1%}."
        )
    text = f"\nRebuilt version {recipe.version} as the champion of {folder}. {verdict}"
    return Output(vars(result) | {"rebuilt": recipe.version, "identical": same}, text)


@command
@click.option("--keep", type=click.IntRange(min=1), help="Keep the data of only the newest N versions.  [default: all]")
@click.option("--yes", is_flag=True, help="Delete. Without this, only show what would go.")
def gc(workspace: Workspace, keep: int | None, yes: bool) -> Output:
    """Free the space that no kept version needs.

    A version with an alias is always kept, as is the best past champion. No model is ever deleted.
    """
    from tqdm import tqdm

    from cbmflow.stores import garbage
    from cbmflow.stores.mlflow.registry import Registry

    with workspace.require().locked():
        plan = garbage.plan(workspace, Registry.of(workspace), keep)
        total = sum(heap.bytes for heap in plan.heaps)
        lines = [f"{tqdm.format_sizeof(heap.bytes, 'B'):>9}  {heap.what} ({heap.count})" for heap in plan.heaps]
        lines.append(f"Kept whole: version {', '.join(map(str, plan.kept)) or 'none'}.")
        if plan.dropped:
            lines.append(
                f"Version {', '.join(map(str, plan.dropped))} will still predict, but can be rebuilt only from a DVC "
                "remote that it was pushed to."
            )
        if yes:
            log.info("\n".join(lines))
            garbage.free(workspace, plan)
    size, again = (
        tqdm.format_sizeof(total, "B"),
        to_type(workspace, "gc", *(["--keep", str(keep)] if keep else []), "--yes"),
    )
    text = f"Freed {size}." if yes else "\n".join([*lines, f"Nothing was deleted. To free {size}, use: {again}"])
    data = {"deleted": yes, "bytes": total, "parts": plan.heaps, "kept": plan.kept, "dropped": plan.dropped}
    return Output(data, text)
