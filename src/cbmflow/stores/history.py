"""Every version that a workspace knows of, with whatever was done to it outside cbmflow."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cbmflow.edits import EditCommand
from cbmflow.promotion.gate import Ruling
from cbmflow.promotion.status import CHAMPION, OutsideMove, Promotion, VersionStatus, outside_moves
from cbmflow.stores.missing import MissingVersions
from cbmflow.stores.mlflow.direct import reader_of
from cbmflow.stores.mlflow.tags import read_statuses
from cbmflow.stores.recipes import Recipe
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
    edit: EditCommand | None = None


def history(workspace: Workspace) -> list[HistoryRow]:
    """Oldest first."""
    statuses = read_statuses(registry := reader_of(workspace))
    missing = MissingVersions(workspace, registry, statuses).of_this_registry().values()
    moves = list(outside_moves(statuses, [recipe.standing for recipe in missing if recipe.standing]))
    rows = [_missing(recipe) for recipe in missing]
    rows += [_registered(status, registry.metrics(number), moves) for number, status in statuses.items()]
    return sorted(rows, key=lambda row: row.version)


def _recorded(status: VersionStatus | None) -> dict[str, Any]:
    names = "created", "data_version", "concept_version", "gate", "promotions", "edit"
    return {name: getattr(status, name) for name in names} if status else {}


def _registered(status: VersionStatus, metrics: dict[str, float], moves: list[OutsideMove]) -> HistoryRow:
    return HistoryRow(
        version=status.version,
        in_registry=True,
        aliases=status.aliases,
        accuracy=metrics.get("accuracy"),
        images=sum(int(metrics.get(f"images_{split}", 0)) for split in ("train", "val", "test")),
        outside_changes=list(_moves_of(status.version, moves)),
        **_recorded(status),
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
