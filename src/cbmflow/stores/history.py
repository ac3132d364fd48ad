"""Every version that a workspace knows of, with whatever was done to it outside cbmflow."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cbmflow.audit.gate import Ruling
from cbmflow.edits import Editing
from cbmflow.stores.missing import MissingVersions
from cbmflow.stores.recipes import Recipe
from cbmflow.stores.registry import CHAMPION, Registry
from cbmflow.stores.standings import OutsideMove, Promotion, Standing, outside_moves, read_standings
from cbmflow.stores.workspace import Workspace


@dataclass(frozen=True)
class HistoryRow:
    version: int
    in_registry: bool
    aliases: list[str]
    accuracy: float | None
    images: int | None
    outside_changes: list[str]
    created: datetime | None = None
    data_version: str | None = None
    concept_version: str | None = None
    gate: Ruling | None = None
    promotions: list[Promotion] = field(default_factory=list)
    edit: Editing | None = None


def history(workspace: Workspace, registry: Registry) -> list[HistoryRow]:
    """Oldest first."""
    standings = read_standings(registry)
    missing = MissingVersions(workspace, registry, standings).of_this_registry().values()
    moves = list(outside_moves(standings, [recipe.standing for recipe in missing if recipe.standing]))
    rows = [_missing(recipe) for recipe in missing]
    rows += [_registered(standing, registry.metrics(number), moves) for number, standing in standings.items()]
    return sorted(rows, key=lambda row: row.version)


def _recorded(standing: Standing | None) -> dict[str, Any]:
    names = "created", "data_version", "concept_version", "gate", "promotions", "edit"
    return {name: getattr(standing, name) for name in names} if standing else {}


def _registered(standing: Standing, metrics: dict[str, float], moves: list[OutsideMove]) -> HistoryRow:
    return HistoryRow(
        version=standing.version,
        in_registry=True,
        aliases=standing.aliases,
        accuracy=metrics.get("accuracy"),
        images=sum(int(metrics.get(f"images_{split}", 0)) for split in ("train", "val", "test")),
        outside_changes=list(_moves_of(standing.version, moves)),
        **_recorded(standing),
    )


def _moves_of(version: int, moves: list[OutsideMove]) -> Iterator[str]:
    for move in moves:
        if move.after == version:
            replaced = f", in place of version {move.before}" if move.before else ""
            yield f"It was made the champion outside cbmflow{replaced}."
        elif move.before == version and move.after is None:
            yield "Its alias champion was removed outside cbmflow."


def _missing(recipe: Recipe) -> HistoryRow:
    changes = [
        "The registry lacks it: it was deleted outside cbmflow, lost with the registry, or made in another clone."
    ]
    if recipe.standing and CHAMPION in recipe.standing.aliases:
        changes.append("It was the champion.")
    return HistoryRow(recipe.version, False, [], recipe.accuracy, None, changes, **_recorded(recipe.standing))
