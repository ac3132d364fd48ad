"""Set a new version beside the champion: the gate's ruling, and what changed."""

from cbmflow.edits import EditCommand
from cbmflow.params import PromotionParams
from cbmflow.promotion import challenge, changes
from cbmflow.promotion.gate import Ruling
from cbmflow.promotion.model_version import ModelVersion
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import never, step
from cbmflow.runtime.context import RunContext

_LISTED = 500


@step("gate", holds=never)
def judge(
    run: RunContext, new: ModelVersion, tags: dict[str, str], params: PromotionParams, command: EditCommand | None
) -> Ruling:
    record = run.promotions.track_record(tags, new.params)
    return challenge.rule_on(new, record, run.versions.first_readable, run.versions.features, params, command)


@step("changes")
def describe_changes(run: RunContext, old: ModelVersion, new: ModelVersion) -> File:
    return run.save("changes.json", changes.compare(old, new, run.versions.features, _LISTED))
