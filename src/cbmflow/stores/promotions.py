"""The gate's rulings and every change of champion, kept as tags of the registered versions."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from cbmflow.audit import gate
from cbmflow.audit.gate import Check, Ruling
from cbmflow.edits import Editing
from cbmflow.errors import UserError
from cbmflow.model import read_folder
from cbmflow.stores import git
from cbmflow.stores.registry import CHALLENGER, CHAMPION, Registry
from cbmflow.stores.workspace import Workspace

EDIT_TAG = "edit"
_RULING_TAG = "gate"
_ANNOUNCED_TAG = "gate_announced"
_PROMOTION_TAG = "promotion-"


class Promotion(BaseModel):
    at: datetime
    action: Literal["passed", "approved", "overrode", "rolled back"]
    by: str
    reason: str
    replaced: int | None


@dataclass(frozen=True)
class Standing:
    """Where a version stands."""

    version: int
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


def ruling_tags(ruling: Ruling) -> dict[str, str]:
    return {_ANNOUNCED_TAG: "no", _RULING_TAG: ruling.model_dump_json()}


class Promotions:
    def __init__(self, workspace: Workspace, registry: Registry) -> None:
        self.workspace, self.registry = workspace, registry
        # Not the workspace's lock: a rollback cannot wait for a retrain to end.
        self._lock = FileLock(workspace.private / "promotion.lock")

    def standings(self) -> dict[int, Standing]:
        aliases, listed = self.registry.aliases(), self.registry.listed()
        promotions = {
            entry.version: sorted(
                (Promotion.model_validate_json(v) for k, v in entry.tags.items() if k.startswith(_PROMOTION_TAG)),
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
            if promotion.action != "passed" or entry.tags.get(_ANNOUNCED_TAG) == "yes"
        }
        return {
            entry.version: Standing(
                version=entry.version,
                aliases=sorted(alias for alias, version in aliases.items() if version == entry.version),
                created=entry.created,
                model_id=entry.tags.get("model_id"),
                data_version=entry.tags.get("data_version"),
                concept_version=entry.tags.get("concept_version"),
                gate=Ruling.model_validate_json(entry.tags[_RULING_TAG]) if _RULING_TAG in entry.tags else None,
                announced=entry.tags.get(_ANNOUNCED_TAG) == "yes",
                promotions=promotions[entry.version],
                has_served=entry.version in served,
                edit=Editing.model_validate_json(entry.tags[EDIT_TAG]) if EDIT_TAG in entry.tags else None,
            )
            for entry in listed
        }

    def rivals(self) -> tuple[int | None, int | None]:
        """The champion, and the best past champion if that is another version."""
        standings = self.standings()
        champion = next((standing for standing in standings.values() if CHAMPION in standing.aliases), None)
        best = champion.gate.best if champion and champion.gate else None
        return champion.version if champion else None, best if best in standings else None

    def rolled_back(self) -> list[Standing]:
        """The versions that a person has gone back from."""
        standings, champion = self.standings(), self.registry.aliases().get(CHAMPION)
        if champion not in standings:
            return []
        left = {p.replaced for standing in standings.values() for p in standing.promotions if p.action == "rolled back"}
        left |= {number for number, standing in standings.items() if standing.has_served and number > champion}
        return [standing for number, standing in standings.items() if number in left]

    def withdrawn(self, model_id: str) -> int | None:
        """A version with these weights that a person has rolled back from, unless the champion has them again."""
        if any(s.model_id == model_id and CHAMPION in s.aliases for s in self.standings().values()):
            return None
        return next((standing.version for standing in self.rolled_back() if standing.model_id == model_id), None)

    def record(self, version: int, ruling: Ruling) -> None:
        for key, value in ruling_tags(ruling).items():
            self.registry.set_tag(version, key, value)

    def carry_out(self, version: int, ruling: Ruling) -> Ruling:
        """Act on a ruling, or on what a crash left undone of it. Returns the ruling as it then stands."""
        with self._lock:
            standings, champion = self.standings(), self.registry.aliases().get(CHAMPION)
            standing = standings[version]
            if version == max(standings):
                self.registry.set_alias(CHALLENGER, version)
            if ruling.outcome != "promoted" or standing.has_served:
                return ruling
            if champion != ruling.champion:  # a person's choice must not be undone
                message = f"Version {champion} was made the champion after this one was judged."
                overtaken = Check(kind="overtaken", result="hold", message=message)
                self.record(version, held := gate.rule([*ruling.checks, overtaken], ruling.champion, ruling.settings))
                return held
            self._crown(version, "passed", "the gate", ruling.reason, champion)
            return ruling

    def announced(self, version: int) -> None:
        self.registry.set_tag(version, _ANNOUNCED_TAG, "yes")

    def promote(self, version: int, by: str | None, reason: str) -> Promotion | None:
        """A person's decision. None if the version is the champion already."""
        with self.registry.download(version) as folder:
            try:
                read_folder(folder)
            except UserError:
                raise UserError(f"The files of version {version} are damaged. Promote another version.") from None
        with self._lock:
            standing, champion = self.standings()[version], self.registry.aliases().get(CHAMPION)
            if version == champion:
                return None
            failed = standing.gate and any(check.result == "fail" for check in standing.gate.checks)
            by = by or git.person(self.workspace.root)
            if standing.has_served:
                return self._crown(version, "rolled back", by, reason, champion)
            return self._crown(version, "overrode" if failed else "approved", by, reason, champion)

    def _crown(self, version: int, action: str, by: str, reason: str, replaced: int | None) -> Promotion:
        """The record comes first, so that no champion lacks one."""
        fields = {"at": datetime.now(UTC), "action": action, "by": by, "reason": reason, "replaced": replaced}
        promotion = Promotion.model_validate(fields)
        # The gate promotes a version once, so a second try after a crash replaces the first one's record.
        name = "gate" if action == "passed" else uuid.uuid4().hex[:8]
        self.registry.set_tag(version, f"{_PROMOTION_TAG}{name}", promotion.model_dump_json())
        self.registry.set_alias(CHAMPION, version)
        return promotion
