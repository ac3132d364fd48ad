"""The checks of an audit, as ``module:class``. Findings of one severity, and parts of the page, come in this order."""

import pkgutil

from cbmflow.audit.checks.base import Check, CheckResult, DataCheck
from cbmflow.audit.evidence import DataEvidence

CHECKS = [
    "shortcuts:ShortcutCheck",
    "backgrounds:BackgroundCheck",
    "copies:CopyCheck",
    "labels:LabelCheck",
    "performance:PerformanceCheck",
    "slices:SliceCheck",
    "groups:GroupCheck",
    "unknown:UnknownCheck",
    "drift:DriftCheck",
    "earlier:EarlierAuditCheck",
    "names:NameCheck",
    "controls:ControlCheck",
    "concepts:ConceptCheck",
    "explanations:ExplanationCheck",
    "training:TrainingCheck",
    "classifier:OwnClassifierCheck",
    "gaps:GapCheck",
]


def all_checks() -> dict[str, Check | DataCheck]:
    return {entry: pkgutil.resolve_name(f"{__package__}.{entry}")() for entry in CHECKS}


def run_data_checks(evidence: DataEvidence) -> dict[str, CheckResult]:
    return {entry: check.run(evidence) for entry, check in all_checks().items() if isinstance(check, DataCheck)}
