"""What an audit of new images carries over from the one that the model was registered with."""

from dataclasses import replace

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence

_MEASURED_ON_LABELS = ("low_accuracy", "weak_class", "untested_class", "overconfident", "split_leak")
"""Findings that only labelled images can confirm or clear."""


class EarlierAuditCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        result = CheckResult()
        for finding in evidence.arrival.earlier if evidence.arrival else []:
            # Clean new images do not undo what the model has learned.
            if finding.kind == "shortcut" and finding.severity != "info":
                where = "In the data that the model was trained on"
            elif finding.kind in _MEASURED_ON_LABELS and not evidence.known.any():
                where = "On the model's own test split"
            else:
                continue
            result.findings.append(replace(finding, earlier=True, message=f"{where}: {finding.message}"))
        if evidence.arrival and not evidence.arrival.searched:
            result.not_checked = ["Shortcuts in the model's training data: no search for them is on record."]
        return result
