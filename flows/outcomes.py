"""What a run and an audit come to, as data and in words."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbmflow.audit.findings import Finding, Verdict
from cbmflow.audit.gate import Ruling
from cbmflow.data.dataset import Skipped
from cbmflow.report.text import change_lines, finding_lines

_LISTED = 10


@dataclass(frozen=True)
class Outcome:
    version: int
    model_id: str
    registered: bool
    """Whether this run made the version."""
    promoted: bool
    champion: int | None
    gate: Ruling | None
    changes: dict[str, Any] | None
    accuracy: float
    nec: float
    concepts: int
    classes: list[str]
    images: dict[str, int]
    embedded: int
    teacher_images: int
    """How many of the training images the concept layer learned from."""
    report: Path
    example: Path
    """A test image to try the model on."""
    synthetic: bool
    data_version: str
    concept_version: str
    metrics: dict[str, float]
    verdict: Verdict
    findings: list[Finding]
    skipped: list[Skipped]
    computed: dict[str, float]
    """The steps that were not cached, with the seconds that each took."""

    def headline(self) -> str:
        state = "Registered" if self.registered else "Nothing new to register:"
        if self.version == self.champion:
            return f"{state} version {self.version}. It is the champion."
        ruled = {"held": "It is held for a person. ", "rejected": "The gate rejected it. ", "promoted": ""}
        champion = f"The champion is version {self.champion}." if self.champion else "There is no champion yet."
        return f"{state} version {self.version}. {ruled[self.gate.outcome] if self.gate else ''}{champion}"

    def summary(self) -> str:
        metrics, images, data = self.metrics, self.images, "synthetic road signs" if self.synthetic else "images"
        lines = [
            self.headline(),
            f"  Accuracy  {self.accuracy:.1%} on {images['test']} unseen {data} (95% interval "
            f"{metrics['accuracy_low']:.1%} to {metrics['accuracy_high']:.1%}); a dense probe gets "
            f"{metrics['dense_accuracy']:.1%}",
            f"  Concepts  {self.nec:.1f} per class, from {self.concepts} kept of "
            f"{metrics['concepts_proposed']:.0f} proposed",
            f"  Images    {images['train']} train, {images['val']} val, {images['test']} test, {images['skipped']} "
            f"skipped, in {len(self.classes)} classes; {self.embedded} embedded in this run",
            f"  Report    {self.report}",
        ]
        if "classifier_agreement" in metrics:
            lines.append(
                f"  Backbone  its own classifier gives the same answer on {metrics['classifier_agreement']:.1%}"
            )
        if self.gate and (self.gate.champion or self.gate.outcome != "promoted"):
            lines.append(f"  Gate      {self.gate.outcome.capitalize()}. {self.gate.reason}")
        if self.changes and self.registered:
            lines += ["", f"Since version {self.changes['before']}:", *change_lines(self.changes)]
        lines += ["", f"{self.verdict.headline}.", *finding_lines(self.findings)]
        return "\n".join(lines + [f"  skipped {file.path}: {file.reason}" for file in self.skipped[:_LISTED]])


@dataclass(frozen=True)
class AuditOutcome:
    model: str
    version: int | None
    new_data: bool
    accuracy: float | None
    images: int
    """How many were audited."""
    labelled: int
    """How many of those the accuracy is measured on."""
    verdict: Verdict
    findings: list[Finding]
    metrics: dict[str, float]
    report: Path

    def summary(self) -> str:
        accuracy = "unknown, as the images have no labels"
        if self.accuracy is not None:
            interval = f"{self.metrics['accuracy_low']:.1%} to {self.metrics['accuracy_high']:.1%}"
            accuracy = f"{self.accuracy:.1%} on the {self.labelled} with a label (95% interval {interval})"
        lines = [
            f"Audited {self.model} on {self.images} {'new' if self.new_data else 'test'} images.",
            f"  Accuracy  {accuracy}",
            f"  Report    {self.report}",
        ]
        return "\n".join([*lines, "", f"{self.verdict.headline}.", *finding_lines(self.findings)])
