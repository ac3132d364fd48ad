"""``cbmflow concepts``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command

if TYPE_CHECKING:
    from cbmflow.concepts.filters import Fate
    from cbmflow.stores.workspace import Workspace


@command
@click.option("--model", help="A version, an alias or a model folder.  [default: the latest run]")
def concepts(workspace: Workspace, model: str | None) -> Output:
    """List every concept with its source and the evidence for its name, and why each dropped one went."""
    from cbmflow.app.concepts import fates_of
    from cbmflow.concepts.filters import FILTERS

    fates, lines = fates_of(workspace, model), []
    names = sorted(
        (fate for fate in fates if fate.evidence != "unnamed" or not fate.kept), key=lambda fate: -fate.score
    )
    kept = [fate for fate in names if fate.kept]
    lines.append(f"{len(kept)} kept, by agreement with CLIP")
    for fate in kept:
        agreed = None if fate.support is None else f"the teachers agree at {fate.support:.2f}"
        why = fate.doubt or "; ".join(str(part) for part in (fate.truth, agreed) if part) or "not tested"
        lines.append(f"{_line(fate)}; {fate.evidence}: {why}")
    if patterns := [fate.concept for fate in fates if fate.kept and fate.evidence == "unnamed"]:
        lines.append(f"\n{len(patterns)} unnamed, whose pictures are in the audit: {', '.join(patterns)}")
    for name, reason in FILTERS.items():
        if group := [fate for fate in names if fate.dropped_by == name]:
            lines.append(f"\n{len(group)} dropped by {name}: {reason} (threshold {group[0].threshold:.3g})")
        for fate in group:
            like = f"; like '{fate.like}'" if fate.like else ""
            why = f"; {fate.doubt}" if fate.doubt and name in ("evidence", "answers") else like
            lines.append(_line(fate) + why + (f"; {fate.truth}" if fate.truth and name != "answers" else ""))
    return Output(fates, "\n".join(lines))


def _line(fate: Fate) -> str:
    source = ", ".join(fate.sources) + (f" of {', '.join(fate.classes)}" if fate.classes else "")
    return f"  {fate.score:<6.3g} {fate.concept:<31} {source}"
