"""What a reader should know before trusting a model, and the verdict that follows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["info", "warning", "critical"]
SEVERITIES = ("critical", "warning", "info")


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    next_step: str = ""
    classes: list[str] = field(default_factory=list)
    """Those that it concerns."""
    earlier: bool = False
    """Whether it comes from the audit that the model was registered with, which has the evidence."""


@dataclass(frozen=True)
class Verdict:
    level: Literal["critical", "warning", "clear"]
    headline: str


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def verdict(findings: Sequence[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    if "critical" in severities:
        return Verdict("critical", "Do not rely on this model or its figures until the critical findings are resolved")
    if "warning" in severities:
        return Verdict("warning", "Use this model with care, and read the warnings first")
    return Verdict("clear", "The checks that were made found nothing serious")
