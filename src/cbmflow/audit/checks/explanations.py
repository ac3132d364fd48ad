"""Why each wrong example's class lost, and whether the examples' LIME maps passed their own tests."""

from typing import Any

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.reasons import against


def _against_the_right_class(case: dict[str, Any], evidence: Evidence) -> dict[str, Any]:
    if case["truth"] in (None, case["nearest"], case["runner_up"]):
        return case
    model, item = evidence.model.bottleneck, next(item for item in evidence.test if item.sha256 == case["sha256"])
    z = model.transform(evidence.embeddings(evidence.backbone, [item])[:])[0].astype(float)
    return case | {"against": against(model, z, case["truth"])}


class ExplanationCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        examples = [_against_the_right_class(case, evidence) for case in evidence.examples]
        result, maps = CheckResult(data={"examples": examples}), [case["lime"] for case in examples]
        if not maps:
            result.not_checked = ["LIME and occlusion: audit.examples is 0."]
        if doubtful := sum(bool(lime["doubts"]) for lime in maps):
            step = "Do not rely on the maps marked so."
            if not all(lime["settled"] for lime in maps):
                step += " Raise audit.lime_samples for those that did not settle."
            message = (
                f"The LIME map fails a check on {doubtful} of the {len(maps)} examples. The concept contributions "
                "beside it are exact, and do not depend on it."
            )
            result.report("unstable_explanation", "info", message, step)
        return result
