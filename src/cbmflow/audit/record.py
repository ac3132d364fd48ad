"""What an audit records of a model, for later audits and comparisons."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from pydantic import BaseModel

from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import Accuracy
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.method.curve import CurvePoint


class Lineage(BaseModel):
    registered: str | None = None
    """The name and version, if the model had them when it was audited."""
    version: int | None = None
    trained: date | None = None
    audited: date | None = None
    """Only of an audit of new images."""
    versions: dict[str, str] = {}
    """Of the data, the concepts and the code that made the model."""
    backbone: EncoderSpec
    teacher: EncoderSpec
    concept_source: str | None = None
    params: dict[str, Any] = {}
    """That the model was trained with."""
    intended_use: str | None = None
    new_data: str | None = None
    """A digest of the new images' contents, paths and labels."""
    audit_seed: int
    audited_with: dict[str, str]


@dataclass(frozen=True)
class Training:
    """What is known of how a model was trained."""

    curve: list[CurvePoint]
    converged: bool = True
    same_decisions: float | None = None


@dataclass(frozen=True)
class Arrival:
    """What sets an audit of new images apart. They are the dataset's test split, after the model's train and val."""

    unknown: dict[str, int]
    """How many images lie under each name that is no class of the model."""
    tested: dict[str, Accuracy]
    """Of each class, on the model's own test split."""
    earlier: list[Finding]
    """From the audit that the model was registered with."""
    searched: bool
    """Whether that audit looked for shortcuts."""


class _ClassResult(BaseModel):
    label: str
    accuracy: Accuracy | None


class AuditRecord(BaseModel):
    """The parts of audit.json that are read again. Format 1 lacks some, and a model folder has none."""

    teacher: str
    rules: list[_ClassResult] = []
    findings: list[Finding] = []
    curve: list[CurvePoint] = []
    same_decisions: float | None = None
    shortcuts: dict[str, Any] = {}
    changes: dict[str, Any] | None = None
    lineage: Lineage | None = None

    def training(self) -> Training:
        converged = all(finding.kind != "not_converged" for finding in self.findings)
        return Training(self.curve, converged, self.same_decisions)

    def arrival(self, unknown: dict[str, int]) -> Arrival:
        tested = {rule.label: rule.accuracy for rule in self.rules if rule.accuracy}
        return Arrival(unknown, tested, self.findings, searched=bool(self.shortcuts))
