"""``cbmflow concepts``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, model_folder
from cbmflow.errors import UserError

if TYPE_CHECKING:
    from cbmflow.concepts.filters import Fate
    from cbmflow.stores.workspace import Workspace


@command
@click.option("--model", help="A version, an alias or a model folder.  [default: the latest run]")
def concepts(workspace: Workspace, model: str | None) -> Result:
    """List every concept with its source, and the filter, score and threshold of each that was dropped."""
    from cbmflow.concepts.filters import FILTERS
    from cbmflow.stores.workspace import FILTERED_CONCEPTS

    if model:
        with model_folder(workspace, model) as (folder, _):
            fates = _read(folder / "concepts.json")
    elif (path := workspace.require().root / FILTERED_CONCEPTS).exists():
        fates = _read(path)
    else:
        raise UserError(f"{workspace.root} has no concepts yet. Make them with: cbmflow run")

    lines = []
    for name, reason in [(None, ""), *FILTERS.items()]:
        group = sorted((fate for fate in fates if fate.dropped_by == name), key=lambda fate: -fate.score)
        if group and name:
            lines.append(f"\n{len(group)} dropped by {name}: {reason} (threshold {group[0].threshold:.3g})")
        elif group:
            lines.append(f"{len(group)} kept, by agreement with CLIP")
        for fate in group:
            source = ", ".join(fate.sources) + (f" of {', '.join(fate.classes)}" if fate.classes else "")
            like = f"; like '{fate.like}'" if fate.like else ""
            lines.append(f"  {fate.score:<6.3g} {fate.concept:<31} {source}{like}")
    return Result(fates, "\n".join(lines))


def _read(path: Path) -> list[Fate]:
    from cbmflow.concepts.filters import FilteredConcepts

    try:
        return FilteredConcepts.model_validate_json(path.read_bytes()).concepts
    except (OSError, ValueError):
        raise UserError(f"{path} is missing or damaged. Check --model, or rebuild it with: cbmflow run") from None
