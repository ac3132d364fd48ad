"""``cbmflow concepts``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace


@command
@click.option("--model", help="A version, an alias or a model folder.  [default: the latest run]")
def concepts(workspace: Workspace, model: str | None) -> Output:
    """List every concept with its source, and the filter, score and threshold of each that was dropped."""
    from cbmflow.app.concepts import fates_of
    from cbmflow.concepts.filters import FILTERS

    fates, lines = fates_of(workspace, model), []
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
    return Output(fates, "\n".join(lines))
