"""Whether the examples' LIME maps passed their own tests."""

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence


class ExplanationCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        result, maps = CheckResult(data={"examples": evidence.examples}), [case["lime"] for case in evidence.examples]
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
