"""Carry out the gate's rulings and people's decisions, and keep a record of every change of champion."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from filelock import FileLock

from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.model_folder import ModelFolder
from cbmflow.promotion import gate
from cbmflow.promotion.challenge import TrackRecord
from cbmflow.promotion.gate import GateCheck, Ruling
from cbmflow.promotion.status import CHALLENGER, CHAMPION, Promotion, VersionStatus
from cbmflow.stores import git, recipes
from cbmflow.stores.missing import MissingVersions
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.mlflow.tags import ANNOUNCED_TAG, PROMOTION_TAG, read_statuses, ruling_tags
from cbmflow.stores.workspace import Workspace


class Promotions:
    def __init__(self, workspace: Workspace, registry: Registry) -> None:
        self.workspace, self.registry = workspace, registry
        # Not the workspace's lock: a rollback cannot wait for a retrain to end.
        self._lock = FileLock(workspace.private / "promotion.lock")

    def statuses(self) -> dict[int, VersionStatus]:
        return read_statuses(self.registry)

    def missing(self) -> MissingVersions:
        return MissingVersions(self.workspace, self.registry, self.statuses())

    def remember(self) -> None:
        """Bring versions/ up to date with the registry."""
        with self._lock:
            self._restore_decisions()
            recipes.write_all(self.workspace, self.registry)

    def _restore_decisions(self) -> None:
        """A registry from a backup lacks what people have decided since. Its champion is left to them."""
        recorded = recipes.read_all(self.workspace)
        for status in self.statuses().values():
            known = recipe.standing if (recipe := recorded.get(status.name)) else None
            for promotion in known.promotions if known else []:
                if promotion.action != "passed" and promotion not in status.promotions:
                    self._write(status.version, promotion)
                    log.warning(
                        "The registry had lost the record that version %d was made the champion by hand, and has it "
                        "again. Check the champion with: cbmflow history",
                        status.version,
                    )

    def next_number(self) -> int:
        return max(self.newest() or 0, self.missing().last_number()) + 1

    def newest(self) -> int | None:
        return max((entry.version for entry in self.registry.listed()), default=None)

    def track_record(self, tags: Mapping[str, str], params: Mapping[str, Any]) -> TrackRecord:
        """For a model that has, or would get, those `tags` and settings."""
        statuses, model_id = self.statuses(), tags["model_id"]
        missing = MissingVersions(self.workspace, self.registry, statuses)
        alike = missing.rolled_back_with_weights(model_id), missing.rolled_back_with_basis(tags, params)
        return TrackRecord(model_id, statuses, list(missing.checks(model_id)), *alike)

    def record(self, version: int, ruling: Ruling) -> None:
        for key, value in ruling_tags(ruling).items():
            self.registry.set_tag(version, key, value)

    def carry_out(self, version: int, ruling: Ruling) -> Ruling:
        """Act on a ruling, or on what a crash left undone of it. Returns the ruling as it then stands."""
        with self._lock:
            statuses, champion = self.statuses(), self.registry.aliases().get(CHAMPION)
            status = statuses[version]
            if version == max(statuses):
                self.registry.set_alias(CHALLENGER, version)
            if ruling.outcome != "promoted" or status.has_served:
                return ruling
            if champion != ruling.champion:  # a person's choice must not be undone
                message = f"Version {champion} was made the champion after this one was judged."
                overtaken = GateCheck(kind="overtaken", result="hold", message=message)
                self.record(version, held := gate.rule([*ruling.checks, overtaken], ruling.champion, ruling.settings))
                return held
            self._crown(version, "passed", "the gate", ruling.reason, champion)
            return ruling

    def announced(self, version: int) -> None:
        self.registry.set_tag(version, ANNOUNCED_TAG, "yes")

    def promote(self, version: int, by: str | None, reason: str) -> Promotion | None:
        """A person's decision. None if the version is the champion already, and there is no loss to accept."""
        with self.registry.download(version) as folder:
            try:
                ModelFolder.read(folder)
            except UserError:
                raise UserError(f"The files of version {version} are damaged. Promote another version.") from None
        with self._lock:
            status, champion = self.statuses()[version], self.registry.aliases().get(CHAMPION)
            if version == champion and not self.missing().unaccepted():
                return None
            failed = status.gate and any(check.result == "fail" for check in status.gate.checks)
            by = by or git.person(self.workspace.root)
            action = "rolled back" if status.has_served else "overrode" if failed else "approved"
            promotion = self._crown(version, "approved" if version == champion else action, by, reason, champion)
            self.remember()
        self.workspace.commit_versions(f"Make version {version} the champion")
        return promotion

    def _crown(self, version: int, action: str, by: str, reason: str, replaced: int | None) -> Promotion:
        """The record comes first, so that no champion lacks one."""
        fields = {"at": datetime.now(UTC), "action": action, "by": by, "reason": reason, "replaced": replaced}
        promotion = Promotion.model_validate(fields | {"without": list(self.missing().unaccepted())})
        self._write(version, promotion)
        self.registry.set_alias(CHAMPION, version)
        return promotion

    def _write(self, version: int, promotion: Promotion) -> None:
        # The gate promotes a version once, so a second try after a crash replaces the first one's record.
        name = "gate" if promotion.action == "passed" else uuid.uuid4().hex[:8]
        self.registry.set_tag(version, f"{PROMOTION_TAG}{name}", promotion.model_dump_json())
