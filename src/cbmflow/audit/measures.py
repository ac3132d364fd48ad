"""How good a model's answers are: accuracy, confusions and calibration, each with its uncertainty."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binomtest

_BINS = 10


@dataclass(frozen=True)
class Accuracy:
    value: float
    low: float
    high: float
    """With `low`, the 95% Wilson interval."""
    right: int
    images: int


@dataclass(frozen=True)
class Lead:
    """How much more often one model is right than another on the same images."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: Accuracy


@dataclass(frozen=True)
class Calibration:
    confidence: float
    """The mean probability given to the predicted class."""
    error: float
    """The expected calibration error: the mean gap between a bin's confidence and its accuracy."""
    bins: list[Bin]


def accuracy(right: np.ndarray) -> Accuracy:
    interval = binomtest(count := int(right.sum()), len(right)).proportion_ci(method="wilson")
    return Accuracy(count / len(right), float(interval.low), float(interval.high), count, len(right))


def lead(right: np.ndarray, other: np.ndarray) -> Lead:
    return lead_of(len(right), int((right & ~other).sum()), int((other & ~right).sum()))


def lead_of(images: int, wins: int, losses: int) -> Lead:
    """With Agresti and Min's 95% interval for paired proportions."""
    count = images + 2
    centre, margin = (wins - losses) / count, 1.96 * (wins + losses + 1 - (wins - losses) ** 2 / count) ** 0.5 / count
    return Lead((wins - losses) / max(images, 1), max(-1, centre - margin), min(1, centre + margin))


def confusions(truth: Sequence[str], predicted: Sequence[str]) -> list[Confusion]:
    """Commonest first."""
    counts = Counter(pair for pair in sorted(zip(truth, predicted, strict=True)) if pair[0] != pair[1])
    return [Confusion(*pair, count) for pair, count in counts.most_common()]


def calibration(confidence: np.ndarray, right: np.ndarray) -> Calibration:
    places = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    bins = [Bin(float(confidence[places == b].mean()), accuracy(right[places == b])) for b in np.unique(places)]
    error = sum(abs(b.confidence - b.accuracy.value) * b.accuracy.images for b in bins) / len(right)
    return Calibration(float(confidence.mean()), error, bins)


def margins(scores: np.ndarray) -> np.ndarray:
    """Each row's lead of its highest score over the second."""
    return np.ptp(np.partition(scores, -2)[:, -2:], axis=1)


def log_odds(logits: np.ndarray, k: int) -> np.ndarray:
    """Of class `k`. Unlike its probability, this keeps moving where the model is all but sure."""
    return logits[:, k] - logsumexp(np.delete(logits, k, axis=1), axis=1)
