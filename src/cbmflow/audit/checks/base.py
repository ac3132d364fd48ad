"""What every check is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from cbmflow.audit.evidence import DataEvidence, Evidence
from cbmflow.audit.findings import Finding, Severity


class CheckResult(BaseModel):
    findings: list[Finding] = []
    not_checked: list[str] = []
    """Sentences on what could not be looked at, and why."""
    data: dict[str, Any] = {}
    """Its keys go into audit.json, and the page's templates see them under `audit`."""
    metrics: dict[str, float] = {}
    """These go to MLflow and metrics.json."""

    def __init__(self, findings: Iterable[Finding] = (), **parts: Any) -> None:
        super().__init__(findings=list(findings), **parts)

    def report(self, kind: str, severity: Severity, message: str, next_step: str, classes: Sequence[str] = ()) -> None:
        self.findings.append(Finding(kind, severity, message, next_step, list(classes)))


class Check(ABC):
    @abstractmethod
    def run(self, evidence: Evidence) -> CheckResult: ...


class DataCheck(ABC):
    """It is not shown the model, so its result stays cached while only the model changes."""

    @abstractmethod
    def run(self, evidence: DataEvidence) -> CheckResult: ...
