"""Carry out the gate's rulings and people's decisions, and keep a record of every change of champion."""

import uuid
from datetime import UTC, datetime

from filelock import FileLock

from cbmflow.audit import gate
from cbmflow.audit.gate import Check, Ruling
from cbmflow.errors import UserError
from cbmflow.model import read_folder
from cbmflow.stores import git, recipes
from cbmflow.stores.missing import MissingVersions
from cbmflow.stores.registry import CHALLENGER, CHAMPION, Registry
from cbmflow.stores.standings import (
    ANNOUNCED_TAG,
    PROMOTION_TAG,
    Promotion,
    Standing,
    champion_of,
    read_standings,
    rolled_back,
    ruling_tags,
)
from cbmflow.stores.workspace import Workspace


class Promotions:
    def __init__(self, workspace: Workspace, registry: Registry) -> None:
        self.workspace, self.registry = workspace, registry
        # Not the workspace's lock: a rollback cannot wait for a retrain to end.
        self._lock = FileLock(workspace.private / "promotion.lock")

    def standings(self) -> dict[int, Standing]:
        return read_standings(self.registry)

    def missing(self) -> MissingVersions:
        return MissingVersions(self.workspace, self.registry, self.standings())

    def remember(self) -> None:
        """Bring versions/ up to date with the registry."""
        with self._lock:
            recipes.write_all(self.workspace, self.registry)

    def rivals(self) -> tuple[int | None, int | None]:
        """The champion, and the best past champion if that is another version."""
        standings = self.standings()
        champion = champion_of(standings)
        best = champion.gate.best if champion and champion.gate else None
        return champion.version if champion else None, best if best in standings else None

    def withdrawn(self, model_id: str) -> int | None:
        """A version with these weights that a person has rolled back from, unless the champion has them again."""
        standings = self.standings()
        if (champion := champion_of(standings)) and champion.model_id == model_id:
            return None
        registered = (standing.version for standing in rolled_back(standings) if standing.model_id == model_id)
        return next(registered, None) or self.missing().rolled_back(model_id)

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
        self.registry.set_tag(version, ANNOUNCED_TAG, "yes")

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
            action = "rolled back" if standing.has_served else "overrode" if failed else "approved"
            promotion = self._crown(version, action, by, reason, champion)
            self.remember()
        self.workspace.commit_versions(f"Make version {version} the champion")
        return promotion

    def _crown(self, version: int, action: str, by: str, reason: str, replaced: int | None) -> Promotion:
        """The record comes first, so that no champion lacks one."""
        fields = {"at": datetime.now(UTC), "action": action, "by": by, "reason": reason, "replaced": replaced}
        promotion = Promotion.model_validate(fields | {"without": list(self.missing().unaccepted())})
        # The gate promotes a version once, so a second try after a crash replaces the first one's record.
        name = "gate" if action == "passed" else uuid.uuid4().hex[:8]
        self.registry.set_tag(version, f"{PROMOTION_TAG}{name}", promotion.model_dump_json())
        self.registry.set_alias(CHAMPION, version)
        return promotion
