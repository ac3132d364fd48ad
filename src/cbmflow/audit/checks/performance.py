"""A model's results on labelled images, overall and by class."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import UNEVEN, Accuracy
from cbmflow.data.dataset import Item
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.standing import Standing
from cbmflow.prose import counted, quoted

_FEW_IMAGES = 100
_FAR_BEHIND = 0.15
_NEAR_CHANCE = 0.15
_OVERCONFIDENT = 0.05
LEAST_TESTED = 5
"""Of a class's images, or groups of them. With fewer, even a perfect score hardly shows it right half of the time."""


@dataclass(frozen=True)
class Term:
    concept: str
    weight: float
    evidence: Standing


@dataclass(frozen=True)
class Rule:
    label: str
    bias: float
    terms: list[Term]
    accuracy: Accuracy | None
    """On this class's images."""
    precision: Accuracy | None
    """On the labelled images that the model gave to it."""
    predicted: int
    """How many images it gave to it, labelled or not."""


def rules(bottleneck: Bottleneck, labels: Sequence[str], predicted: Sequence[str], units: np.ndarray) -> list[Rule]:
    """An empty label is unknown."""
    truth, answers = np.array(labels), np.array(predicted)

    def among(rows: np.ndarray) -> Accuracy | None:
        return measures.accuracy(truth[rows] == answers[rows], units[rows]) if rows.any() else None

    found = []
    for label, row, bias in zip(
        bottleneck.classes, bottleneck.coef.tolist(), bottleneck.intercept.tolist(), strict=True
    ):
        terms = [Term(*term) for term in zip(bottleneck.concepts, row, bottleneck.evidence, strict=True) if term[1]]
        terms.sort(key=lambda term: -term.weight)
        given = answers == label
        found.append(Rule(label, bias, terms, among(truth == label), among(given & (truth != "")), int(given.sum())))
    return found


def far_behind(scores: Mapping[str, Accuracy], overall: Accuracy) -> list[str]:
    """Those that are surely well under the whole, worst first."""
    behind = [name for name, score in scores.items() if score.high < overall.value - _FAR_BEHIND]
    return sorted(behind, key=lambda name: scores[name].high)


def untested(classes: Sequence[str], labels: np.ndarray, units: np.ndarray) -> Iterator[Finding]:
    """`labels` and `units` are those of the images tested."""
    counts = {label: len(set(units[labels == label])) for label in classes}
    if not (few := sorted((label for label in classes if counts[label] < LEAST_TESTED), key=counts.__getitem__)):
        return
    images, groups = int((labels == few[0]).sum()), counts[few[0]]
    has = counted(images, "image", "images") if images else "no image"
    if groups < images:
        has += f" from {counted(groups, 'group or picture', 'groups or pictures')}"
    yield Finding(
        "untested_class",
        "warning",
        f"How well the model does on {quoted(few)} is unknown: '{few[0]}' was tested on {has}.",
        f"Audit or train with more images of each, so that it is tested on {LEAST_TESTED} or more that are "
        "independent of each other.",
        few,
    )


def findings(overall: Accuracy, classes: Sequence[Rule], calibration: measures.Calibration) -> Iterator[Finding]:
    scored = {rule.label: rule.accuracy for rule in classes if rule.accuracy}
    commonest, size = Counter({label: score.images for label, score in scored.items()}).most_common(1)[0]
    # Where one class dwarfs the rest, a good model may rightly give up some accuracy to find the small ones.
    near_chance = fmean(score.value for score in scored.values()) < 1 / len(classes) + _NEAR_CHANCE
    if len(scored) > 1 and near_chance and overall.low <= size / overall.images:
        yield Finding(
            "low_accuracy",
            "critical" if overall.value <= size / overall.images else "warning",
            f"At {overall.value:.1%}, the model is not clearly better than always answering '{commonest}' "
            f"({size / overall.images:.1%}).",
            "Check the labels, add images of the smaller classes, or try another backbone.",
        )
    if behind := far_behind(scored, overall):
        worst = scored[behind[0]]
        yield Finding(
            "weak_class",
            "warning",
            f"The model does far worse on {quoted(behind)} than overall. "
            f"Of {counted(worst.images, 'image', 'images')} of '{behind[0]}', it gets {worst.right} right.",
            "See what they are confused with, and add images of them.",
            behind,
        )
    if calibration.confidence > overall.high + _OVERCONFIDENT:
        yield Finding(
            "overconfident",
            "warning",
            f"The model is {calibration.confidence:.0%} sure on average, but right {overall.value:.0%} of the time.",
            "Do not read its probabilities as chances of being right.",
        )
    if overall.images < _FEW_IMAGES:
        yield Finding(
            "small_test_split",
            "info",
            f"With {overall.images} images tested, accuracy could be anywhere from {overall.low:.0%} to "
            f"{overall.high:.0%}.",
            "Add labelled images to narrow that.",
        )


class PerformanceCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        known, model, overall = evidence.known, evidence.model.bottleneck, evidence.accuracy()
        given, predicted = (
            np.array([item.label for item in evidence.test]),
            np.array(evidence.classes)[evidence.answers],
        )
        by_class, balanced, calibration = rules(model, given.tolist(), predicted.tolist(), evidence.units), None, None
        result = CheckResult(metrics={"nec": model.nec})
        if overall:
            right, units = evidence.right[known], evidence.units[known]
            balanced = measures.balanced_accuracy(right, evidence.truth[known], units)
            calibration = measures.calibration(evidence.confidence[known], right, units)
            result.findings += [
                *findings(overall, by_class, calibration),
                *untested(evidence.classes, given, evidence.units),
            ]
            for name, score in (("accuracy", overall), ("balanced_accuracy", balanced)):
                result.metrics |= {name: score.value, f"{name}_low": score.low, f"{name}_high": score.high}
            result.metrics |= {"class_ratio": balanced.class_ratio, "calibration_error": calibration.error}
        else:
            result.not_checked = ["Accuracy, calibration and labels: these images have no labels."]
        leaked = {
            Item(**pair["image"]) for pair in evidence.found["copies"]["leaks"] if pair["image"]["split"] == "test"
        }
        result.data = {
            "accuracy": result.metrics.get("accuracy"),
            "balanced_accuracy": result.metrics.get("balanced_accuracy"),
            "nec": model.nec,
            "test": overall,
            "balanced": balanced,
            "uneven": bool(balanced and balanced.class_ratio >= UNEVEN),
            "without_leaks": evidence.accuracy(np.array([i not in leaked for i in evidence.test])) if leaked else None,
            "confusions": measures.confusions(given[known].tolist(), predicted[known].tolist()),
            "calibration": calibration,
            "rules": by_class,
        }
        return result
