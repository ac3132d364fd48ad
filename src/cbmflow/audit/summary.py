"""The audit of one model on its test split or on new images, as one document."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from cbmflow.audit import (
    cases,
    concepts,
    controls,
    copies,
    drift,
    edits,
    fidelity,
    labels,
    measures,
    performance,
    shortcuts,
    slices,
)
from cbmflow.audit.classifier import OwnClassifier
from cbmflow.audit.concepts import Profile, Sweep, Weight
from cbmflow.audit.findings import Finding, Verdict, by_severity, counted, quoted, verdict
from cbmflow.audit.measures import Accuracy
from cbmflow.concepts.filters import Fate
from cbmflow.data.dataset import Dataset, Item, Skipped
from cbmflow.edits import Applied
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.errors import suggest
from cbmflow.matrices import Matrix, Subset
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.head import CurvePoint

FORMAT = 2
_MEASURED_ON_LABELS = ("low_accuracy", "weak_class", "untested_class", "overconfident", "split_leak")
"""Findings that only labelled images can confirm or clear."""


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


@dataclass(frozen=True)
class Model:
    id: str
    backbone: EncoderSpec
    teacher: str
    bottleneck: Bottleneck
    fates: list[Fate]
    groups: list[list[str]] | None
    """None if its folder does not record them."""
    training: Training
    edits: Sequence[Applied] = ()


@dataclass(frozen=True)
class Checks:
    shortcuts: shortcuts.ShortcutCheck
    labels: labels.LabelCheck | None
    copies: copies.CopyCheck
    classifier: OwnClassifier | None = None


@dataclass(frozen=True)
class Answers:
    """A classifier's class numbers for the test split, in order. They may stop short of its end."""

    classes: np.ndarray
    curve: list[CurvePoint]


@dataclass(frozen=True)
class Audit:
    """docs/audit.md says what each part is."""

    format: int
    model_id: str
    backbone: str
    teacher: str
    precision: str
    same_decisions: float | None
    synthetic: bool
    new_data: bool
    images: dict[str, int]
    verdict: Verdict
    findings: list[Finding]
    not_checked: list[str]
    accuracy: float | None
    balanced_accuracy: float | None
    nec: float
    agreement: float
    test: Accuracy | None
    balanced: measures.BalancedAccuracy | None
    uneven: bool
    without_leaks: Accuracy | None
    baselines: list[controls.Baseline]
    own_classifier: OwnClassifier | None
    columns: list[slices.Column]
    confusions: list[measures.Confusion]
    calibration: measures.Calibration | None
    curve: list[CurvePoint]
    rules: list[performance.Rule]
    concepts: list[Fate]
    groups: list[list[str]]
    profiles: list[Profile]
    importance: list[Weight]
    dependence: list[Sweep]
    examples: list[dict[str, Any]]
    shortcuts: shortcuts.ShortcutCheck
    labels: labels.LabelCheck | None
    copies: copies.CopyCheck
    drift: list[drift.Shift]
    skipped: list[Skipped]

    def metrics(self) -> dict[str, float]:
        scored = {}
        if self.test and self.balanced and self.calibration:
            scored = {"accuracy": self.test.value, "accuracy_low": self.test.low, "accuracy_high": self.test.high}
            scored |= {
                "balanced_accuracy": self.balanced.value,
                "balanced_accuracy_low": self.balanced.low,
                "balanced_accuracy_high": self.balanced.high,
                "class_ratio": self.balanced.class_ratio,
                "calibration_error": self.calibration.error,
            }
        if self.own_classifier:
            scored["classifier_agreement"] = self.own_classifier.agreement.value
        severities = Counter(finding.severity for finding in self.findings)
        return {
            **scored,
            **{f"{baseline.name}_accuracy": baseline.accuracy.value for baseline in self.baselines},
            "nec": self.nec,
            "agreement": self.agreement,
            "concepts_proposed": len(self.concepts),
            "concepts_kept": sum(fate.kept for fate in self.concepts),
            "findings_critical": severities["critical"],
            "findings_warning": severities["warning"],
            **{f"images_{split}": count for split, count in self.images.items()},
        }


def examined(dataset: Dataset, new: bool) -> list[Item]:
    """The images that an audit is about. The test split comes last."""
    return [item for split in (["test"] if new else ["train", "val", "test"]) for item in dataset.split(split)]


def build_audit(
    model: Model,
    dataset: Dataset,
    arrival: Arrival | None,
    features: Matrix,
    answers: np.ndarray,
    confidence: np.ndarray,
    rivals: Mapping[str, Answers],
    checks: Checks,
    examples: list[dict[str, Any]],
    seed: int,
) -> Audit:
    """`features` follows `examined`. `answers` and `confidence` are the model's, for the test split."""
    bottleneck, items, test = model.bottleneck, examined(dataset, bool(arrival)), dataset.split("test")
    groups = model.groups or []
    number = {label: k for k, label in enumerate(bottleneck.classes)}
    truth = np.array([number.get(item.label, -1) for item in test])
    known, right, units = truth >= 0, answers == truth, dataset.units(test)
    given, predicted = np.array([item.label for item in test]), np.array(bottleneck.classes)[answers]

    def accuracy(rows: np.ndarray) -> Accuracy | None:
        return measures.accuracy(right[rows], units[rows]) if rows.any() else None

    baselines = []
    for name, rival in rivals.items():
        if len(rows := np.flatnonzero(known[: len(rival.classes)])):
            theirs = rival.classes[rows] == truth[rows]
            lead = measures.lead(right[rows], theirs, units[rows])
            baselines.append(controls.Baseline(name, measures.accuracy(theirs, units[rows]), lead, rival.curve))
    shuffled = (np.flatnonzero(known) if known.any() else np.arange(len(test)))[: concepts.SHUFFLED_IMAGES]
    test_features = Subset(features, np.arange(len(items) - len(test), len(items)))
    importance, dependence = concepts.influence(
        bottleneck, groups, test_features[shuffled], np.where(known, truth, answers)[shuffled], seed
    )
    leaked = {pair.image for pair in checks.copies.leaks if pair.image.split == "test"}
    overall, counts = accuracy(known), dataset.counts()
    balanced = measures.balanced_accuracy(right[known], truth[known], units[known]) if overall else None
    measurable = arrival and len(test) >= drift.LEAST_IMAGES
    audit = Audit(
        format=FORMAT,
        model_id=model.id,
        backbone=model.backbone.name,
        teacher=model.teacher,
        precision=model.backbone.precision,
        same_decisions=model.training.same_decisions,
        synthetic=dataset.synthetic,
        new_data=bool(arrival),
        images=counts,
        verdict=verdict([]),
        findings=[],
        not_checked=[],
        accuracy=overall.value if overall else None,
        balanced_accuracy=balanced.value if balanced else None,
        nec=bottleneck.nec,
        agreement=fmean(fate.score for fate in model.fates if fate.kept),
        test=overall,
        balanced=balanced,
        uneven=bool(balanced and balanced.class_ratio >= performance.UNEVEN),
        without_leaks=accuracy(known & [item not in leaked for item in test]) if leaked else None,
        baselines=baselines,
        own_classifier=checks.classifier,
        columns=slices.by_column(dataset, [item for item in test if item.label], right[known]),
        confusions=measures.confusions(given[known].tolist(), predicted[known].tolist()),
        calibration=measures.calibration(confidence[known], right[known], units[known]) if overall else None,
        curve=model.training.curve,
        rules=performance.rules(bottleneck, given.tolist(), predicted.tolist(), units),
        concepts=model.fates,
        groups=groups,
        profiles=concepts.profiles(bottleneck, groups, items, features),
        importance=_by_units(importance, units[shuffled]),
        dependence=dependence,
        examples=examples,
        shortcuts=checks.shortcuts,
        labels=checks.labels,
        copies=checks.copies,
        drift=drift.shifts(bottleneck, test_features, counts["train"] or np.inf, units=units) if measurable else [],
        skipped=dataset.skipped,
    )
    found = list(_findings(audit, model, arrival, Counter(item.label for item in items), dataset.untaught))
    if overall:
        found += performance.untested(bottleneck.classes, given, units)
    found = by_severity(found)
    return replace(audit, findings=found, verdict=verdict(found), not_checked=list(_not_checked(audit, model, arrival)))


def _by_units(importance: list[Weight], units: np.ndarray) -> list[Weight]:
    """With the margins that hold even if the images of a unit all move alike."""
    wider = measures.design_effect(np.zeros(len(units)), units) ** 0.5 - 1
    return [
        replace(w, low=w.low - wider * (w.drop - w.low), high=w.high + wider * (w.high - w.drop)) for w in importance
    ]


def _findings(
    audit: Audit, model: Model, arrival: Arrival | None, sizes: Counter[str], untaught: Mapping[str, int]
) -> Iterator[Finding]:
    yield from shortcuts.findings(audit.shortcuts, audit.new_data)
    yield from copies.findings(
        audit.copies, audit.test.images if audit.test else None, audit.images["test"], audit.new_data
    )
    if audit.labels:
        yield from labels.findings(audit.labels, sizes)
    if audit.test and audit.calibration:
        yield from performance.findings(audit.test, audit.rules, audit.calibration)
        yield from slices.findings(audit.columns, audit.test)
    if arrival:
        yield from drift.findings(audit.drift, audit.test, drift.expected(arrival.tested, sizes))
        yield from _about_arrival(arrival, model.bottleneck.classes, labelled=bool(audit.test))
    yield from edits.findings(model.edits)
    yield from controls.findings(audit.baselines)
    yield from concepts.findings(audit.agreement)
    yield from cases.findings(audit.examples)
    yield from fidelity.findings(audit.precision, audit.same_decisions)
    if not model.training.converged:
        yield Finding(
            "not_converged",
            "warning",
            "The solver stopped short of the best head; the metric head_gap says by how much at most.",
            "Lower head.nec, or raise head.lam.",
        )
    if untaught:
        yield Finding(
            "unknown_classes",
            "warning",
            f"Only the test or validation split has {quoted(list(untaught))}, so the model cannot give that answer. "
            f"The accuracy leaves out {counted(sum(untaught.values()), 'such image', 'such images')}."
            + suggest(next(iter(untaught)), model.bottleneck.classes),
            "Add training images of each, correct its name, or take it out of the data.",
            list(untaught),
        )
    if audit.skipped:
        yield Finding(
            "skipped_files",
            "warning",
            f"{counted(len(audit.skipped), 'file was', 'files were')} skipped, such as {audit.skipped[0].path}.",
            "Repair or remove them.",
        )


def _about_arrival(arrival: Arrival, classes: list[str], labelled: bool) -> Iterator[Finding]:
    for finding in arrival.earlier:
        if finding.kind == "shortcut":  # clean new images do not undo what the model has learned
            yield replace(
                finding, earlier=True, message=f"In the data that the model was trained on: {finding.message}"
            )
        elif finding.kind in _MEASURED_ON_LABELS and not labelled:
            yield replace(finding, earlier=True, message=f"On the model's own test split: {finding.message}")
    if names := list(arrival.unknown):
        yield Finding(
            "unknown_classes",
            "warning" if labelled else "info",
            f"The model has no class {quoted(names)}, so "
            f"{counted(sum(arrival.unknown.values()), 'image counts', 'images count')} as unlabelled."
            + suggest(names[0], classes),
            "If these are labels, name them as the model's classes are named, or train a model that has them.",
        )


def _not_checked(audit: Audit, model: Model, arrival: Arrival | None) -> Iterator[str]:
    if not audit.test:
        yield "Accuracy, calibration and labels: these images have no labels."
    elif not audit.labels:
        yield f"Wrong labels: that takes {labels.LEAST_IMAGES} labelled images."
    if audit.test and not any(baseline.name in controls.CONTROLS for baseline in audit.baselines):
        yield "Whether the concepts beat random directions: no controls were trained with this model."
    if unchecked := audit.shortcuts.unchecked:
        yield (
            f"Shortcuts in {quoted(unchecked)}: that takes {shortcuts.LEAST_IMAGES} images of a class, and other "
            "classes to compare with."
        )
    if unwatched := audit.shortcuts.unwatched:
        yield f"Watermarks with no fixed place in {quoted(unwatched)}: the teacher has seen too few of their images."
    if arrival and not arrival.searched:
        yield "Shortcuts in the model's training data: no search for them is on record."
    if model.groups is None:
        yield "Which concepts are correlated: this model does not record it, so each is taken by itself."
    if audit.new_data and not audit.images["train"]:
        yield "Whether the model was trained on any of these images: its training data is not at hand."
    if audit.new_data and not audit.drift:
        yield f"Drift: that takes {drift.LEAST_IMAGES} images."
    if not audit.examples:
        yield "LIME and occlusion: audit.examples is 0."
    yield "Shortcuts other than watermarks, fixed marks, borders and colour casts, such as a telling background."
    yield "Whether each concept measures what its name says, fairness to groups of people, and images unlike these."
