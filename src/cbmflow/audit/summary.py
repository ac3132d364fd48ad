"""The audit of one model on its test split or on new images, as one document. docs/json.md describes it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cbmflow.audit.checks.base import CheckResult
from cbmflow.audit.checks.registry import all_checks
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding, Verdict, by_severity, verdict
from cbmflow.files import as_json

FORMAT = 2
_NEVER_CHECKED = (
    "Other shortcuts than those under 'The data', such as a ruler that lies in a different place each time.",
    "Whether a person would agree with each name that is not confirmed: two teachers can share a mistake.",
    "Fairness to groups of people, and accuracy on images unlike these.",
)


class Audit(NamedTuple):
    document: dict[str, Any]
    metrics: dict[str, float]
    verdict: Verdict
    findings: list[Finding]


def build_audit(model_id: str, evidence: Evidence, done: Mapping[str, CheckResult]) -> Audit:
    """Run the checks, but for those that are `done` already."""
    results = []
    for name, check in all_checks().items():
        results.append(done[name] if name in done else check.run(evidence))
        evidence.found |= as_json(results[-1].data)
    findings, counts = by_severity(f for result in results for f in result.findings), evidence.dataset.counts()
    metrics = {name: value for result in results for name, value in result.metrics.items()}
    metrics |= {f"findings_{level}": sum(f.severity == level for f in findings) for level in ("critical", "warning")}
    metrics |= {f"images_{split}": count for split, count in counts.items()}
    document = {
        "format": FORMAT,
        "model_id": model_id,
        "backbone": evidence.model.backbone.name,
        "teacher": evidence.teacher.name,
        "synthetic": evidence.dataset.synthetic,
        "new_data": evidence.new,
        "images": counts,
        "verdict": verdict(findings),
        "findings": findings,
        "not_checked": [*(line for result in results for line in result.not_checked), *_NEVER_CHECKED],
    }
    return Audit(as_json(document) | evidence.found, metrics, verdict(findings), findings)
