"""``cbmflow history``, ``diff`` and ``promote``."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, photos_option, registry_of

if TYPE_CHECKING:
    from cbmflow.stores.history import HistoryRow
    from cbmflow.stores.standings import Promotion
    from cbmflow.stores.workspace import Workspace


@command
def history(workspace: Workspace) -> Result:
    """List the versions, with the gate's ruling on each, and who promoted it and why."""
    from cbmflow.stores import history

    rows = history.history(workspace, registry_of(workspace))
    lines = [f"{'Version':<8} {'Made (UTC)':<17} {'Accuracy':>8} {'Images':>8}  {'Data':<8}  Aliases"]
    lines += [line for row in rows for line in _entry(row)]
    return Result(rows, "\n".join(lines) if rows else "There is no version yet. Make one with: cbmflow run")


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
            yield f"{'':<8} {promotion.at:%Y-%m-%d %H:%M}: {_told(promotion)}"
    for change in row.outside_changes:
        yield f"{'':<8} {change}"


def _told(promotion: Promotion) -> str:
    deed = {"approved": "approved it", "overrode": "overrode the gate", "rolled back": "rolled back to it"}
    replaced = f", in place of version {promotion.replaced}" if promotion.replaced else ""
    return f"{promotion.by} {deed[promotion.action]}{replaced}. {promotion.reason or 'No reason was given.'}"


@command
@click.argument("before")
@click.argument("after")
@photos_option
def diff(workspace: Workspace, before: str, after: str, no_photos: bool) -> Result:
    """Show what changed from one version, or alias, to another, and write a page with the pictures."""
    from cbmflow import files
    from cbmflow.audit.changes import compare
    from cbmflow.report.pages import changes_page
    from cbmflow.report.text import change_lines
    from cbmflow.stores.shelf import Shelf

    registry = registry_of(workspace.require())
    numbers, shelf = [registry.resolve(reference) for reference in (before, after)], Shelf(workspace, registry)
    changes = json.loads(files.json_bytes(compare(shelf.open(numbers[0]), shelf.open(numbers[1]), shelf.features)))
    photos = workspace.params_file().params().audit.photos and not no_photos
    page = changes_page(changes, shelf.locate if photos else None)
    report = workspace.reports("diff") / f"v{numbers[0]}-v{numbers[1]}-{files.sha256(page)[:8]}.html"
    files.write(report, page)
    lines = [f"From version {numbers[0]} to version {numbers[1]}:", *change_lines(changes, detail=True)]
    return Result(changes | {"report": report}, "\n".join([*lines, f"Page: {report}"]))


@command
@click.argument("version")
@click.option("--reason", default="", help="Why, for the record.")
@click.option("--by", help="Who decided.  [default: your git identity, or login name]")
def promote(workspace: Workspace, version: str, reason: str, by: str | None) -> Result:
    """Make VERSION the champion: approve a held one, override the gate, or roll back."""
    from cbmflow.stores.promotions import Promotions

    registry = registry_of(workspace.require())
    number = registry.resolve(version)
    promotion = Promotions(workspace, registry).promote(number, by, reason)
    text = f"is the champion. {_told(promotion)}" if promotion else "is the champion already."
    return Result({"version": number, "champion": number, "promotion": promotion}, f"Version {number} {text}")
