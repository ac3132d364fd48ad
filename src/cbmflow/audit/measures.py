"""What the audit measures: accuracy, and the rule of each class."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import binomtest

from cbmflow.method.bottleneck import Bottleneck


@dataclass(frozen=True)
class Accuracy:
    value: float
    low: float
    high: float
    """With `low`, the 95% Wilson interval."""
    right: int
    images: int


@dataclass(frozen=True)
class Term:
    concept: str
    weight: float


@dataclass(frozen=True)
class Rule:
    label: str
    bias: float
    terms: list[Term]
    accuracy: Accuracy
    """On this class's test images."""


def accuracy(truth: Sequence[str], predicted: Sequence[str]) -> Accuracy:
    right = sum(a == b for a, b in zip(truth, predicted, strict=True))
    interval = binomtest(right, len(truth)).proportion_ci(method="wilson")
    return Accuracy(right / len(truth), float(interval.low), float(interval.high), right, len(truth))


def rules(bottleneck: Bottleneck, truth: Sequence[str], predicted: Sequence[str]) -> list[Rule]:
    found = []
    for label, row, bias in zip(
        bottleneck.classes, bottleneck.coef.tolist(), bottleneck.intercept.tolist(), strict=True
    ):
        terms = [Term(concept, weight) for concept, weight in zip(bottleneck.concepts, row, strict=True) if weight]
        answers = [answer for answer, actual in zip(predicted, truth, strict=True) if actual == label]
        terms.sort(key=lambda term: -term.weight)
        found.append(Rule(label, bias, terms, accuracy([label] * len(answers), answers)))
    return found
