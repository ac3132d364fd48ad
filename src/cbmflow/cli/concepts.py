"""``cbmflow concepts``."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, model_folder
from cbmflow.errors import UserError

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace


@command
@click.option("--model", help="A version, an alias or a model folder.  [default: the latest run]")
def concepts(workspace: Workspace, model: str | None) -> Result:
    """List every concept with its source, and the filter, score and threshold of each that was dropped."""
    from cbmflow.concepts.filters import FILTERS, FilteredConcepts
    from cbmflow.stores.workspace import FILTERED_CONCEPTS

    latest = workspace.root / FILTERED_CONCEPTS
    if not model and not (workspace.require() and latest.exists()):
        raise UserError(f"{workspace.root} has no concepts yet. Make them with: cbmflow run")
    with ExitStack() as stack:
        path = stack.enter_context(model_folder(workspace, model))[0] / "concepts.json" if model else latest
        try:
            fates = FilteredConcepts.model_validate_json(path.read_bytes()).concepts
        except (OSError, ValueError):
            raise UserError(f"{path} is missing or damaged. Check --model, or rebuild it with: cbmflow run") from None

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
    return fates, "\n".join(lines)
