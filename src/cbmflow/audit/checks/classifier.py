"""How often a concept model answers as its backbone's own classifier does."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import linear_sum_assignment

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.measures import Accuracy
from cbmflow.data.dataset import Dataset, Item


@dataclass(frozen=True)
class OwnClassifier:
    agreement: Accuracy
    accuracy: Accuracy | None
    """Of the classifier, on those of the images that have a label."""
    outputs: int
    matched_by: Literal["order", "pairing", "majority"]
    """How its outputs, which have no names, were given to the classes."""


def _counts(outputs: np.ndarray, labels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    counts = np.zeros(shape)
    np.add.at(counts, (outputs, labels), 1)
    return counts


def _paired(outputs: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return linear_sum_assignment(_counts(outputs, labels, (classes, classes)) + np.eye(classes) / 2, maximize=True)[1]


def compare(
    train: np.ndarray,
    labels: np.ndarray,
    test: np.ndarray,
    answers: np.ndarray,
    truth: np.ndarray,
    classes: int,
    units: np.ndarray | None = None,
) -> OwnClassifier:
    """`train` and `test` are the classifier's scores. `answers` are the concept model's; a `truth` of -1 is none.
    `units` are the test images', as for `measures.accuracy`.

    With an output for each class, they are taken in the order of the sorted class names, unless a pairing that is
    learned on half of `train` does better on the other half. Otherwise each goes to its commonest class in `train`.
    """
    if train.shape[1] == 1:  # one score for two classes
        train, test = (np.hstack([0 * scores, scores]) for scores in (train, test))
    width, outputs = train.shape[1], train.argmax(axis=1)
    how: Literal["order", "pairing", "majority"]
    if width != classes:
        counts = _counts(outputs, labels, (width, classes))
        how, meaning = "majority", np.where(counts.any(axis=1), counts.argmax(axis=1), -1)
    elif (_paired(outputs[::2], labels[::2], classes)[outputs] == labels)[1::2].sum() > (outputs == labels)[1::2].sum():
        how, meaning = "pairing", _paired(outputs, labels, classes)
    else:
        how, meaning = "order", np.arange(classes)
    theirs, known = meaning[test.argmax(axis=1)], truth >= 0
    units = np.arange(len(test)) if units is None else units
    accuracy = measures.accuracy((theirs == truth)[known], units[known]) if known.any() else None
    return OwnClassifier(measures.accuracy(theirs == answers, units), accuracy, width, how)


def images_to_classify(dataset: Dataset, classes: int) -> tuple[list[Item], list[Item]]:
    """Those that match its outputs to the classes, and those that it is tested on."""
    return dataset.split("train")[: max(500, 6 * classes)], dataset.split("test")[:1000]


class OwnClassifierCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        if not evidence.own_classifier:
            return CheckResult(data={"own_classifier": None})
        matched, tested = images_to_classify(evidence.dataset, len(evidence.classes))
        train, test = (evidence.embeddings(evidence.own_classifier, items)[:] for items in (matched, tested))
        answers, truth, units = (column[: len(tested)] for column in (evidence.answers, evidence.truth, evidence.units))
        found = compare(train, evidence.numbers(matched), test, answers, truth, len(evidence.classes), units)
        return CheckResult(data={"own_classifier": found}, metrics={"classifier_agreement": found.agreement.value})
