"""Where each registered version stands: its ruling and its promotions, as its tags in MLflow record them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from cbmflow.audit.gate import Ruling
from cbmflow.edits import Editing
from cbmflow.stores.registry import CHAMPION, KEY_TAG, Registry

EDIT_TAG = "edit"
ANNOUNCED_TAG = "gate_announced"
PROMOTION_TAG = "promotion-"
_RULING_TAG = "gate"


class Promotion(BaseModel):
    at: datetime
    action: Literal["passed", "approved", "overrode", "rolled back"]
    by: str
    reason: str
    replaced: int | None
    without: list[str] = []
    """The versions that the registry lacked at the time, by name. They hold no later model."""


@dataclass(frozen=True)
class Standing:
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
    edit: Editing | None


@dataclass(frozen=True)
class OutsideMove:
    """A change of champion that no promotion accounts for. None is no champion."""

    before: int | None
    after: int | None


def name_of(version: int, key: str) -> str:
    """Two clones, or two registries, can each make a version of one number."""
    return f"v{version}-{key[:8]}"


def ruling_tags(ruling: Ruling) -> dict[str, str]:
    return {ANNOUNCED_TAG: "no", _RULING_TAG: ruling.model_dump_json()}


def read_standings(registry: Registry) -> dict[int, Standing]:
    aliases, listed = registry.aliases(), registry.listed()
    promotions = {
        entry.version: sorted(
            (Promotion.model_validate_json(v) for k, v in entry.tags.items() if k.startswith(PROMOTION_TAG)),
            key=lambda promotion: promotion.at,
        )
        for entry in listed
    }
    # MLflow's own tools move the alias without a record, and a crash can leave the gate's record without the alias.
    served = {promotion.replaced for some in promotions.values() for promotion in some} | {aliases.get(CHAMPION)}
    served |= {
        entry.version
        for entry in listed
        for promotion in promotions[entry.version]
        if promotion.action != "passed" or entry.tags.get(ANNOUNCED_TAG) == "yes"
    }
    return {
        entry.version: Standing(
            version=entry.version,
            name=name_of(entry.version, entry.tags.get(KEY_TAG, "")),
            aliases=sorted(alias for alias, version in aliases.items() if version == entry.version),
            created=entry.created,
            model_id=entry.tags.get("model_id"),
            data_version=entry.tags.get("data_version"),
            concept_version=entry.tags.get("concept_version"),
            gate=Ruling.model_validate_json(entry.tags[_RULING_TAG]) if _RULING_TAG in entry.tags else None,
            announced=entry.tags.get(ANNOUNCED_TAG) == "yes",
            promotions=promotions[entry.version],
            has_served=entry.version in served,
            edit=Editing.model_validate_json(entry.tags[EDIT_TAG]) if EDIT_TAG in entry.tags else None,
        )
        for entry in listed
    }


def champion_of(standings: dict[int, Standing]) -> Standing | None:
    return next((standing for standing in standings.values() if CHAMPION in standing.aliases), None)


def rolled_back(standings: dict[int, Standing]) -> list[Standing]:
    """The versions that a person has gone back from."""
    left = {p.replaced for standing in standings.values() for p in standing.promotions if p.action == "rolled back"}
    if champion := champion_of(standings):
        left |= {number for number, standing in standings.items() if standing.has_served and number > champion.version}
    return [standing for number, standing in standings.items() if number in left]


def outside_moves(standings: dict[int, Standing], missing: Iterable[Standing]) -> Iterator[OutsideMove]:
    """Each promotion names the champion that it replaced, so a break in that chain was made with another tool."""
    known = [*standings.values(), *(standing for standing in missing if standing.version not in standings)]
    chain = [(promotion, s.version) for s in known if s.has_served for promotion in s.promotions]
    chain.sort(key=lambda link: link[0].at)
    champion = champion_of(standings)
    expected = [None, *(version for _, version in chain)]
    found = [*(promotion.replaced for promotion, _ in chain), champion.version if champion else None]
    for before, after in zip(expected, found, strict=True):
        from_before_the_gate = before is None and after in standings and not standings[after].gate
        went_with_its_version = after is None and before not in standings
        if before != after and not from_before_the_gate and not went_with_its_version:
            yield OutsideMove(before, after)
