"""Where each registered version stands: its ruling and its promotions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from cbmflow.edits import EditCommand
from cbmflow.promotion.gate import Ruling

CHAMPION = "champion"
CHALLENGER = "challenger"


class Promotion(BaseModel):
    at: datetime
    action: Literal["passed", "approved", "overrode", "rolled back"]
    by: str
    reason: str
    replaced: int | None
    without: list[str] = []
    """The versions that the registry lacked at the time, by name. They hold no later model."""


@dataclass(frozen=True)
class VersionStatus:
    version: int
    name: str
    aliases: list[str]
    created: datetime
    model_id: str | None
    data_version: str | None
    concept_version: str | None
    gate: Ruling | None
    announced: bool
    """Whether the run that made the ruling got as far as telling anyone."""
    promotions: list[Promotion]
    has_served: bool
    edit: EditCommand | None


@dataclass(frozen=True)
class OutsideMove:
    """A change of champion that no promotion accounts for. None is no champion."""

    before: int | None
    after: int | None


def champion_of(statuses: dict[int, VersionStatus]) -> VersionStatus | None:
    return next((status for status in statuses.values() if CHAMPION in status.aliases), None)


def rolled_back(statuses: dict[int, VersionStatus]) -> list[VersionStatus]:
    """The versions that a person has gone back from."""
    left = {p.replaced for status in statuses.values() for p in status.promotions if p.action == "rolled back"}
    if champion := champion_of(statuses):
        left |= {number for number, status in statuses.items() if status.has_served and number > champion.version}
    return [status for number, status in statuses.items() if number in left]


def outside_moves(statuses: dict[int, VersionStatus], missing: Iterable[VersionStatus]) -> Iterator[OutsideMove]:
    """Each promotion names the champion that it replaced, so a break in that chain was made with another tool."""
    known = [*statuses.values(), *(status for status in missing if status.version not in statuses)]
    chain = [(promotion, s.version) for s in known if s.has_served for promotion in s.promotions]
    chain.sort(key=lambda link: link[0].at)
    champion = champion_of(statuses)
    expected = [None, *(version for _, version in chain)]
    found = [*(promotion.replaced for promotion, _ in chain), champion.version if champion else None]
    for before, after in zip(expected, found, strict=True):
        from_before_the_gate = before is None and after in statuses and not statuses[after].gate
        went_with_its_version = after is None and before not in statuses
        if before != after and not from_before_the_gate and not went_with_its_version:
            yield OutsideMove(before, after)


def rivals(statuses: dict[int, VersionStatus]) -> tuple[int | None, int | None]:
    """The champion, and the best past champion if that is another version."""
    champion = champion_of(statuses)
    best = champion.gate.best if champion and champion.gate else None
    return champion.version if champion else None, best if best in statuses else None
