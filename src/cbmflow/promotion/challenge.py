"""The whole ruling on a new version: the gate's comparison, and what the workspace's past has to say."""

from collections.abc import Callable
from dataclasses import dataclass

from cbmflow.edits import EditCommand
from cbmflow.params import PromotionParams
from cbmflow.promotion import edit_rules, gate
from cbmflow.promotion.gate import GateCheck, Ruling
from cbmflow.promotion.model_version import Features, ModelVersion
from cbmflow.promotion.status import VersionStatus, champion_of, rivals, rolled_back

OpenVersion = Callable[[int | None], ModelVersion | None]
"""It gives None for a version whose files are missing or damaged."""


@dataclass(frozen=True)
class TrackRecord:
    """What is known of earlier versions that bears on one model."""

    model_id: str
    statuses: dict[int, VersionStatus]
    about_missing: list[GateCheck]
    """From the versions that the registry lacks."""
    missing_with_its_weights: int | None
    missing_with_its_basis: int | None
    """Each is one of those versions, which a person rolled back."""


def rule_on(
    new: ModelVersion,
    record: TrackRecord,
    open_version: OpenVersion,
    features: Features,
    params: PromotionParams,
    command: EditCommand | None,
) -> Ruling:
    numbers = rivals(record.statuses)
    champion, best = map(open_version, numbers)
    served = [status for status in record.statuses.values() if status.has_served]
    if lost := [number for number, found in zip(numbers, (champion, best), strict=True) if number and not found]:
        checks = [_hold("comparable", f"The files of version {lost[0]} are missing or damaged.")]
    elif not champion and record.about_missing:
        checks = list(record.about_missing)
    elif not champion and served:
        message = "The champion's alias was removed outside cbmflow, so there is nothing to compare it with."
        checks = [_hold("comparable", f"{message} Choose a champion, as in: cbmflow promote {served[-1].version}")]
    else:
        checks = gate.judge(new, champion, best, features, params).checks
    if champion and command:
        same = [status.version for status in served if status.model_id == record.model_id]
        restored = same[-1] if same and command.undoes and new.basis == champion.basis else None
        checks = list(edit_rules.for_an_edit(checks, champion.number, restored))
    if champion:
        checks += edit_rules.unapproved(new, champion, command)
    checks += _withdrawn(new, champion, record, open_version)
    if numbers[0]:
        checks += record.about_missing
    return gate.rule(checks, numbers[0], params)


def _hold(kind: str, message: str) -> GateCheck:
    return GateCheck(kind=kind, result="hold", message=message)


def _withdrawn(
    new: ModelVersion, champion: ModelVersion | None, record: TrackRecord, open_version: OpenVersion
) -> list[GateCheck]:
    """A model that matches a rolled-back version is held, even if its edits differ, unless the champion matches too."""
    withdrawn, current = rolled_back(record.statuses), champion_of(record.statuses)
    number = next((s.version for s in withdrawn if s.model_id == record.model_id), record.missing_with_its_weights)
    if number and not (current and current.model_id == record.model_id):
        return [_hold("withdrawn", f"It has the weights of version {number}, which a person rolled back.")]
    if not champion or (basis := new.basis) == champion.basis:
        return []
    alike = (status.version for status in withdrawn if (old := open_version(status.version)) and old.basis == basis)
    if number := next(alike, record.missing_with_its_basis):
        return [_hold("withdrawn", f"It has the data and settings of version {number}, which a person rolled back.")]
    return []
