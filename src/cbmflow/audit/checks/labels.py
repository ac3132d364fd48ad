"""Labels that are probably wrong: those that a classifier which never saw them is confident against."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from cbmflow.audit.checks.base import CheckResult, DataCheck
from cbmflow.audit.evidence import DataEvidence
from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import margins
from cbmflow.data.dataset import Item
from cbmflow.matrices import Matrix, Subset, spans
from cbmflow.method.rules import class_sums
from cbmflow.prose import counted, quoted

LEAST_IMAGES = 50
_SUSPECT = 0.8
_LEAST_NOISE = 0.01
"""A few wrong labels barely move the estimate of their share, and no real data has none."""
_WORRYING_SHARE = 0.025
_WORRYING_CLASS_SHARE = 0.04
_CALIBRATION_ROWS = 5000
_LEAST_HABIT = 5
_DISTINCT = 0.85
_MOST_MIXED = 0.5
_RIDGES = (0.003, 0.03, 0.3, 3.0)

Judge = Callable[[np.ndarray], np.ndarray]
"""From row numbers to each class's score, from a fit that did not use those rows' labels."""


@dataclass(frozen=True)
class Suspect:
    image: Item
    likely: str
    chance: float
    """That its label is wrong."""


@dataclass(frozen=True)
class LabelSearch:
    images: int
    estimate: float
    """The share of wrong labels, counting those that cannot be picked out."""
    suspects: list[Suspect]
    """Likeliest first."""


def _some(count: int) -> np.ndarray:
    return np.arange(0, count, -(-count // _CALIBRATION_ROWS))


def leave_one_out(features: Matrix, labels: np.ndarray, classes: int) -> Judge:
    """Ridge regression on the classes, whose fit without any one row follows from the fit to all of them."""
    count, width = features.shape
    centre = features[_some(count)].mean(axis=0)

    def read(rows: Any) -> np.ndarray:
        return np.pad(features[rows] - centre, ((0, 0), (0, 1)), constant_values=1).astype(np.float64)

    gram, sums = np.zeros((width + 1, width + 1)), np.zeros((classes, width + 1))
    for rows in spans(count, 2048):
        x = read(rows)
        gram += x.T @ x
        sums += class_sums(x, labels[rows], classes)
    penalised = np.diag([gram.diagonal()[:-1].mean() + 1e-12] * width + [0])

    def judge_with(ridge: float) -> Judge:
        inverse = np.linalg.inv(gram + ridge * penalised)
        weights = inverse @ sums.T

        def judge(rows: np.ndarray) -> np.ndarray:
            x = read(rows)
            scores, leverage = x @ weights, np.einsum("ij,ij->i", x @ inverse, x)
            scores[np.arange(len(x)), labels[rows]] -= leverage
            return scores / (1 - leverage)[:, None]

        return judge

    some, no_habits = _some(count), np.zeros((classes, classes))
    return min(map(judge_with, _RIDGES), key=lambda judge: _calibrate(judge(some), labels[some], no_habits)[2])


def _slips(noise: float, habits: np.ndarray) -> np.ndarray:
    """(given, true): the chance of each label for each class. `noise` goes to all alike, and `habits` to some."""
    slips = np.maximum(noise / (len(habits) - 1), habits) * (1 - np.eye(len(habits)))
    return slips + np.diag((1 - slips.sum(axis=0)).clip(min=0.05))


def _joint(scores: np.ndarray, labels: np.ndarray, sharpness: float, slips: np.ndarray) -> np.ndarray:
    """(rows, classes): the chance that a row is of each class and gets the label that it has."""
    return softmax(sharpness * scores, axis=1) * slips[labels]


def _calibrate(scores: np.ndarray, labels: np.ndarray, habits: np.ndarray) -> tuple[float, float, float]:
    """The likeliest sharpness of the scores and noise in the labels, and their log loss."""
    spread = scores.std(axis=1).mean() + 1e-12

    def loss(logs: np.ndarray) -> float:
        joint = _joint(scores, labels, np.exp(logs[0]) / spread, _slips(np.exp(logs[1]), habits))
        return -np.log(joint.sum(axis=1)).mean()

    best = minimize(loss, np.log([2, 0.02]), bounds=np.log([(0.01, 30), (1e-4, 0.4)]))
    return np.exp(best.x[0]) / spread, np.exp(best.x[1]), best.fun


def _habits(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(given, true): the rates at which one class is regularly mislabelled as one other.

    Classes that merely look alike are mixed up where the judge is unsure. A wrong label is as common where it is sure,
    which can be told only if the judge is otherwise right when it answers that label.
    """
    classes, answers = scores.shape[1], scores.argmax(axis=1)
    leads, (sure, unsure) = margins(scores), np.zeros((2, classes, classes))
    for k in np.unique(answers):
        ranked = labels[answers == k][np.argsort(-leads[answers == k])]
        sure[:, k], unsure[:, k] = (np.bincount(half, minlength=classes) for half in np.array_split(ranked, 2))
    rates = sure / sure.sum(axis=0).clip(min=1)
    within_pair = (sure + unsure + (sure + unsure).diagonal()) / (sure + unsure).sum(axis=0).clip(min=1)
    distinct = within_pair.T >= _DISTINCT
    return rates * (distinct & (sure >= _LEAST_HABIT) & (sure >= 0.4 * unsure) & (rates + rates.T < _MOST_MIXED))


def check_labels(items: Sequence[Item], classes: Sequence[str], labels: np.ndarray, judge: Judge) -> LabelSearch:
    some = _some(len(items))
    habits = _habits(scores := judge(some), labels[some])
    sharpness, noise, _ = _calibrate(scores, labels[some], habits)
    slips, suspects = _slips(max(noise, _LEAST_NOISE), habits), []
    for rows in spans(len(items), 2048):
        joint = _joint(judge(np.arange(len(items))[rows]), labels[rows], sharpness, slips)
        chances, likely = 1 - joint[np.arange(len(joint)), labels[rows]] / joint.sum(axis=1), joint.argmax(axis=1)
        for i in np.flatnonzero((chances >= _SUSPECT) & (likely != labels[rows])).tolist():
            suspects.append(Suspect(items[rows.start + i], classes[likely[i]], round(float(chances[i]), 4)))
    estimate = max(1 - _slips(noise, habits).diagonal()[scores.argmax(axis=1)].mean(), len(suspects) / len(items))
    return LabelSearch(len(items), round(float(estimate), 4), sorted(suspects, key=lambda suspect: -suspect.chance))


def findings(check: LabelSearch, sizes: Counter[str]) -> Iterator[Finding]:
    """`sizes` counts the images of each class."""
    if not check.suspects:
        return
    counts = Counter(suspect.image.label for suspect in check.suspects)
    worst = sorted(counts, key=lambda label: -counts[label] / sizes[label])[:5]
    (given, likely), most = Counter((s.image.label, s.likely) for s in check.suspects).most_common(1)[0]
    crowded = any(count >= max(8, _WORRYING_CLASS_SHARE * sizes[label]) for label, count in counts.items())
    where = ", ".join(f"{quoted([label])} ({counts[label]})" for label in worst)
    message = (
        f"Of {check.images} images, {counted(len(check.suspects), 'probably has', 'probably have')} the wrong label, "
    )
    message += f"including some in {where}." if len(counts) > len(worst) else f"in {where}."
    if most > 1:
        message += f" {most} labelled {quoted([given])} look like {quoted([likely])}."
    yield Finding(
        "label_error",
        "warning" if crowded or (check.estimate >= _WORRYING_SHARE and len(check.suspects) >= 3) else "info",
        message,
        "Look at them in the report, move those that are wrong, and train again.",
        worst,
    )


class LabelCheck(DataCheck):
    def run(self, evidence: DataEvidence) -> CheckResult:
        """Without a judge that has seen none of the images, each is judged by all the others."""
        rows = np.flatnonzero([bool(item.label) for item in evidence.items])
        if len(rows) < LEAST_IMAGES:
            too_few = [f"Wrong labels: that takes {LEAST_IMAGES} labelled images."] if len(rows) else []
            return CheckResult(data={"labels": None}, not_checked=too_few)
        items = [evidence.items[row] for row in rows]
        features = evidence.features if len(items) == len(evidence.items) else Subset(evidence.features, rows)
        given = evidence.numbers(items)
        if logits := evidence.judge:
            found = check_labels(items, evidence.classes, given, lambda some: logits(features[some]))
        else:
            found = check_labels(items, evidence.classes, given, leave_one_out(features, given, len(evidence.classes)))
        return CheckResult(findings(found, Counter(item.label for item in items)), data={"labels": found})
