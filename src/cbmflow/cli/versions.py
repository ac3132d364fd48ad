"""``cbmflow history``, ``diff`` and ``promote``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, photos_option

if TYPE_CHECKING:
    from cbmflow.promotion.status import Promotion
    from cbmflow.stores.history import HistoryRow
    from cbmflow.stores.workspace import Workspace


@command
def history(workspace: Workspace) -> Output:
    """List the versions, with the gate's ruling on each, and who promoted it and why."""
    from cbmflow.stores.history import history

    rows = history(workspace)
    lines = [f"{'Version':<8} {'Made (UTC)':<17} {'Accuracy':>8} {'Images':>8}  {'Data':<8}  Aliases"]
    lines += [line for row in rows for line in _entry(row)]
    return Output(rows, "\n".join(lines) if rows else "There is no version yet. Make one with: cbmflow run")


def _entry(row: HistoryRow) -> Iterator[str]:
    created = f"{row.created:%Y-%m-%d %H:%M}" if row.created else ""
    accuracy = "" if row.accuracy is None else f"{row.accuracy:.1%}"
    aliases = ", ".join(row.aliases) if row.in_registry else "(missing)"
    yield (
        f"{row.version:<8} {created:<17} {accuracy:>8} {row.images or '':>8}  {row.data_version or '':<8.8}  {aliases}"
    ).rstrip()
    if made := row.edit:
        yield f"{'':<8} {made.by} edited version {made.parent}: {made.what}. That {made.effect}. {made.reason}".rstrip()
    if row.gate:
        yield f"{'':<8} Gate: {row.gate.outcome}. {row.gate.reason}"
    for promotion in row.promotions:
        if promotion.action != "passed":
            yield f"{'':<8} {promotion.at:%Y-%m-%d %H:%M}: {_told(promotion, row.version)}"
    for change in row.outside_changes:
        yield f"{'':<8} {change}"


def _told(promotion: Promotion, version: int) -> str:
    deed = {"approved": "approved it", "overrode": "overrode the gate", "rolled back": "rolled back to it"}
    replaced = f", in place of version {promotion.replaced}" if promotion.replaced not in (None, version) else ""
    return f"{promotion.by} {deed[promotion.action]}{replaced}. {promotion.reason or 'No reason was given.'}"


@command
@click.argument("before")
@click.argument("after")
@photos_option
def diff(workspace: Workspace, before: str, after: str, no_photos: bool) -> Output:
    """Show what changed from one version, or alias, to another, and write a page with the pictures."""
    from cbmflow.app.versions import diff
    from cbmflow.report.text import change_lines

    changes, report = diff(workspace, before, after, not no_photos)
    lines = [f"From version {changes['before']} to version {changes['after']}:", *change_lines(changes, detail=True)]
    return Output(changes | {"report": report}, "\n".join([*lines, f"Page: {report}"]))


@command
@click.argument("version")
@click.option("--reason", default="", help="Why, for the record.")
@click.option("--by", help="Who decided.  [default: your git identity, or login name]")
def promote(workspace: Workspace, version: str, reason: str, by: str | None) -> Output:
    """Make VERSION the champion: approve a held one, override the gate, or roll back."""
    from cbmflow.app.versions import promote

    number, promotion = promote(workspace, version, by, reason)
    text = f"is the champion. {_told(promotion, number)}" if promotion else "is the champion already."
    return Output({"version": number, "champion": number, "promotion": promotion}, f"Version {number} {text}")
