"""What a run, an audit and an edit come to, as data and in words. docs/json.md describes the attributes."""

from __future__ import annotations

from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmflow.audit.findings import Finding, Verdict
from cbmflow.audit.measures import UNEVEN, Lead
from cbmflow.data.dataset import SkippedFile
from cbmflow.edits import Edit
from cbmflow.method.standing import STANDINGS
from cbmflow.promotion.gate import Ruling
from cbmflow.prose import counted
from cbmflow.report.text import change_lines, edit_lines, evidence_line, finding_lines

if TYPE_CHECKING:
    from cbmflow.promotion.changes import ChangedAnswer, Changes

_LISTED = 10


def _with_interval(metrics: dict[str, float], name: str, of_what: str) -> str:
    return f"{metrics[name]:.1%} {of_what} (95% interval {metrics[f'{name}_low']:.1%} to {metrics[f'{name}_high']:.1%})"


def _accuracy_lines(metrics: dict[str, float], images: str, ending: str = "") -> list[str]:
    """Balanced accuracy comes first where the classes are uneven."""
    overall = _with_interval(metrics, "accuracy", f"on {images}") + ending
    if metrics["class_ratio"] < UNEVEN:
        return [f"  Accuracy  {overall}"]
    balanced = _with_interval(metrics, "balanced_accuracy", "balanced, with each class counting the same")
    return [f"  Accuracy  {balanced}", f"            {overall}"]


def _declined_lines(metrics: dict[str, float]) -> list[str]:
    if not (share := metrics.get("declined")):
        return []
    counting = "; accuracy counts those by their nearest class" if "accuracy" in metrics else ""
    return [f"  Unknown   it declines {share:.1%} of these images{counting}"]


class _WithVerdict:
    """A result with a verdict, in a terminal and in a notebook."""

    metrics: dict[str, float]

    def _copy_metrics(self, *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, self.metrics.get(name))
        shares = {standing: self.metrics[f"evidence_{standing}"] for standing in STANDINGS}
        object.__setattr__(self, "evidence_share", shares)

    def _repr_html_(self) -> str:
        from cbmflow.report.pages import notebook_view

        return notebook_view(self)


@dataclass(frozen=True)
class RunResult(_WithVerdict):
    version: int
    model_id: str
    registered: bool
    """Whether this run made the version."""
    promoted: bool
    champion: int | None
    gate: Ruling | None
    changes: dict[str, Any] | None
    edits: list[dict[str, Any]]
    accuracy: float = field(init=False)
    nec: float = field(init=False)
    concepts: int = field(init=False)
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
    skipped: list[SkippedFile]
    computed: dict[str, float]
    """The steps that were not cached, with the seconds that each took."""
    balanced_accuracy: float = field(init=False)
    evidence_share: dict[str, float] = field(init=False)
    domain: str | None = None
    """What the images were taken to show."""

    def __post_init__(self) -> None:
        self._copy_metrics("accuracy", "balanced_accuracy", "nec")
        object.__setattr__(self, "concepts", int(self.metrics["concepts_kept"]))

    def headline(self) -> str:
        state = "Registered" if self.registered else "Nothing new to register:"
        if self.version == self.champion:
            return f"{state} version {self.version}. It is the champion."
        ruled = {"held": "It is held for a person. ", "rejected": "The gate rejected it. ", "promoted": ""}
        champion = f"The champion is version {self.champion}." if self.champion else "There is no champion yet."
        return f"{state} version {self.version}. {ruled[self.gate.outcome] if self.gate else ''}{champion}"

    def figures(self) -> list[str]:
        metrics, images, data = self.metrics, self.images, "synthetic road signs" if self.synthetic else "images"
        probe = f"; a dense probe gets {metrics['dense_accuracy']:.1%}"
        patterns = int(metrics["patterns"])
        lines = [
            *_accuracy_lines(metrics, f"{metrics['images_test']:.0f} unseen {data}", probe),
            *_declined_lines(metrics),
            evidence_line(self.evidence_share),
            f"  Concepts  {self.nec:.1f} per class, from {self.concepts - patterns} kept of "
            f"{metrics['concepts_proposed']:.0f} proposed"
            + (f", and {counted(patterns, 'pattern', 'patterns')}" if patterns else "")
            + (f"; the images show {self.domain}" if self.domain else ""),
            f"  Images    {images['train']} train, {images['val']} val, {images['test']} test, {images['skipped']} "
            f"skipped, in {len(self.classes)} classes; {self.embedded} embedded in this run",
            f"  Report    {self.report}",
        ]
        if "classifier_agreement" in metrics:
            lines.append(
                f"  Backbone  its own classifier gives the same answer on {metrics['classifier_agreement']:.1%}"
            )
        lines += edit_lines(self.edits)
        if self.gate and (self.gate.champion or self.gate.outcome != "promoted"):
            lines.append(f"  Gate      {self.gate.outcome.capitalize()}. {self.gate.reason}")
        if self.changes and self.registered:
            lines += ["", f"Since version {self.changes['before']}:", *change_lines(self.changes)]
        return lines

    def summary(self) -> str:
        lines = [self.headline(), *self.figures(), "", f"{self.verdict.headline}.", *finding_lines(self.findings)]
        return "\n".join(lines + [f"  skipped {file.path}: {file.reason}" for file in self.skipped[:_LISTED]])


@dataclass(frozen=True)
class EditResult:
    ids: list[int]
    what: str
    parent: int | None
    images: int
    fixed: int
    broken: int
    lead: Lead
    flips: list[ChangedAnswer]
    """With the three before it, on the validation images and beside the parent."""
    edits: list[dict[str, Any]]
    report: Path | None = None
    version: int | None = None
    """None, with all that follows, in a dry run."""
    promoted: bool = False
    champion: int | None = None
    gate: Ruling | None = None
    accuracy: float | None = None
    verdict: Verdict | None = None
    findings: list[Finding] = field(default_factory=list)
    computed: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, changed: list[Edit], compared: Changes, edits: list[dict[str, Any]], learns: bool) -> EditResult:
        deeds = [f"undo edit {edit.id} ({edit})" if edit.undone else str(edit) for edit in changed]
        what = "; ".join(["learn from the answers", *deeds] if learns else deeds)
        figures = compared.compared, compared.flipped["fixed"], compared.flipped["broken"]
        ids = [edit.id for edit in changed]
        assert compared.lead  # an edit and its parent have the same data
        return cls(ids, what, compared.before, *figures, compared.lead, compared.flips, edits)

    def registered_as(self, run: RunResult) -> EditResult:
        shared = ("version", "promoted", "champion", "gate", "accuracy", "verdict", "findings", "report", "computed")
        return replace(self, **{name: getattr(run, name) for name in shared})

    def headline(self) -> str:
        if not self.version:
            return f"Preview of an edit to version {self.parent}: {self.what}. Nothing was saved."
        ruled = "It is the champion." if self.version == self.champion else "It is held for a person."
        return f"Registered version {self.version}, from version {self.parent}: {self.what}. {ruled}"

    def effect_line(self) -> str:
        value, low, high = (100 * share for share in astuple(self.lead))
        own = ""
        if any(edit["sha256"] and not edit["undone"] for edit in self.edits):
            own = ", which leave out any that an edit was made on"
        return (
            f"It fixes {self.fixed} and breaks {self.broken} of {self.images} validation images{own}: {value:+.1f} "
            f"points (95% interval {low:+.1f} to {high:+.1f})."
        )

    def summary(self) -> str:
        lines = [self.headline(), f"  Effect    {self.effect_line()}", *edit_lines(self.edits)]
        if self.gate:
            lines.append(f"  Gate      {self.gate.outcome.capitalize()}. {self.gate.reason}")
        lines.append(f"  Report    {self.report}")
        return "\n".join(
            lines + (["", f"{self.verdict.headline}.", *finding_lines(self.findings)] if self.verdict else [])
        )


@dataclass(frozen=True)
class AuditResult(_WithVerdict):
    model: str
    version: int | None
    new_data: bool
    accuracy: float | None = field(init=False)
    images: int
    """How many were audited."""
    labelled: int
    """How many of those the accuracy is measured on."""
    verdict: Verdict
    findings: list[Finding]
    metrics: dict[str, float]
    report: Path
    balanced_accuracy: float | None = field(init=False)
    evidence_share: dict[str, float] = field(init=False)
    declined: float | None = field(init=False)
    """The share of the images that the model declines. None, if it never does."""

    def __post_init__(self) -> None:
        self._copy_metrics("accuracy", "balanced_accuracy", "declined")

    def headline(self) -> str:
        return f"Audited {self.model} on {self.images} {'new' if self.new_data else 'test'} images."

    def figures(self) -> list[str]:
        accuracy = ["  Accuracy  unknown, as the images have no labels"]
        if self.accuracy is not None:
            accuracy = _accuracy_lines(self.metrics, f"the {self.labelled} with a label")
        return [
            *accuracy,
            *_declined_lines(self.metrics),
            evidence_line(self.evidence_share),
            f"  Report    {self.report}",
        ]

    def summary(self) -> str:
        return "\n".join(
            [self.headline(), *self.figures(), "", f"{self.verdict.headline}.", *finding_lines(self.findings)]
        )
