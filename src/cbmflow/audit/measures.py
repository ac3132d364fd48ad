"""How good a model's answers are: accuracy, confusions and calibration, each with its uncertainty."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy

_BINS = 10
UNEVEN = 1.5
"""From this ratio of the largest class to the smallest, a headline gives balanced accuracy."""
_Z = NormalDist().inv_cdf(0.975)
_CAUTION = 0.04
"""How much evidence the guess that a unit's images all agree is worth. benchmarks/intervals.py shows what it gives."""


@dataclass(frozen=True)
class Accuracy:
    value: float
    low: float
    high: float
    """With `low`, the 95% Wilson interval, on as many independent images as these are worth."""
    right: int
    images: int


@dataclass(frozen=True)
class BalancedAccuracy:
    """The mean of the classes' accuracies, with its 95% interval."""

    value: float
    low: float
    high: float
    class_ratio: float
    """The images of the largest class over those of the smallest. A class that has none takes no part."""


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


def accuracy(right: np.ndarray, units: np.ndarray | None = None) -> Accuracy:
    """`units` names each image's independent unit, as `Dataset.units` does. Without it, each is its own."""
    count, images = int(right.sum()), len(right)
    return Accuracy(count / images, *_wilson(count / images, images / design_effect(right, units)), count, images)


def balanced_accuracy(right: np.ndarray, labels: np.ndarray, units: np.ndarray) -> BalancedAccuracy:
    """Its interval spans two others, as each alone is too narrow somewhere.

    One adds up the classes' own margins (Zou and Donner's MOVER), which fails if they have few images or share groups.
    The other is Wilson's on all that the images are worth, which fails if a small class is far less sure than the rest.
    """
    members = [labels == label for label in np.unique(labels)]
    shares = np.array([right[rows].mean() for rows in members])
    sizes = np.array([rows.sum() for rows in members])
    trials = sizes / [design_effect(right[rows], units[rows]) for rows in members]
    value, ends = float(shares.mean()), np.array(list(map(_wilson, shares, trials)))
    below, above = np.linalg.norm(ends - shares[:, None], axis=0) / len(members)
    low, high = _wilson(value, min(len(members) ** 2 / (1 / trials).sum(), len(right) / design_effect(right, units)))
    return BalancedAccuracy(
        value, float(min(low, value - below)), float(max(high, value + above)), float(sizes.max() / sizes.min())
    )


def _wilson(share: float, trials: float) -> tuple[float, float]:
    centre = 2 * trials * share + _Z**2
    margin = _Z * (_Z**2 + 4 * trials * share * (1 - share)) ** 0.5
    low, high = ((centre + side) / (2 * (trials + _Z**2)) for side in (-margin, margin))
    return 0.0 if share == 0 else low, 1.0 if share == 1 else high


def lead(right: np.ndarray, other: np.ndarray, units: np.ndarray | None = None) -> Lead:
    """`units` is as for `accuracy`."""
    wins, losses = int((right & ~other).sum()), int((other & ~right).sum())
    return lead_of(len(right), wins, losses, design_effect(right.astype(int) - other, units))


def lead_of(images: int, wins: int, losses: int, effect: float = 1) -> Lead:
    """With Agresti and Min's 95% interval for paired proportions, on the counts divided by their design effect."""
    count, net, changed = images / effect + 2, (wins - losses) / effect, (wins + losses) / effect
    centre, margin = net / count, 1.96 * (changed + 1 - net**2 / count) ** 0.5 / count
    return Lead((wins - losses) / max(images, 1), max(-1, centre - margin), min(1, centre + margin))


def design_effect(outcomes: np.ndarray, units: np.ndarray | None) -> float:
    """How many images it takes to tell as much about the mean outcome as one independent image would.

    That is 1 + (m - 1) * r, where m is the size of an image's unit on average, and r is the correlation within a
    unit. Few units say little about r, and so do outcomes that hardly vary. So r starts at 1, where a whole unit counts
    as one image, and moves to its estimate as the evidence grows. A last factor allows for few units, as Student's t
    does. Outcomes are whole numbers from -1 to 1.
    """
    if units is None:
        return 1.0
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    images, others = len(outcomes), sizes - 1
    if not others.any():
        return 1.0
    companions = (sizes * others).sum() / images
    correlation = 1.0
    # Single images do not vouch for a large unit.
    if (evidence := (_count(others) - 1) * outcomes.var()) > 0:
        totals = np.bincount(unit, outcomes - outcomes.mean())
        observed = (totals**2 / (1 - sizes / images)).sum() / (images * outcomes.var(ddof=1))
        estimate = np.clip((observed - 1) / companions, 0, 1)
        correlation = (evidence * estimate + _CAUTION) / (evidence + _CAUTION)
    return float(1 + companions * correlation * (1 + 1.5 / _count(sizes)))


def _count(sizes: np.ndarray) -> float:
    """How many parts of one size these are worth (Kish)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def confusions(truth: Sequence[str], predicted: Sequence[str]) -> list[Confusion]:
    """Commonest first."""
    counts = Counter(pair for pair in sorted(zip(truth, predicted, strict=True)) if pair[0] != pair[1])
    return [Confusion(*pair, count) for pair, count in counts.most_common()]


def calibration(confidence: np.ndarray, right: np.ndarray, units: np.ndarray) -> Calibration:
    places = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    members = [places == place for place in np.unique(places)]
    bins = [Bin(float(confidence[rows].mean()), accuracy(right[rows], units[rows])) for rows in members]
    error = sum(abs(b.confidence - b.accuracy.value) * b.accuracy.images for b in bins) / len(right)
    return Calibration(float(confidence.mean()), error, bins)


def margins(scores: np.ndarray) -> np.ndarray:
    """Each row's lead of its highest score over the second."""
    return np.ptp(np.partition(scores, -2)[:, -2:], axis=1)


def log_odds(logits: np.ndarray, k: int) -> np.ndarray:
    """Of class `k`. Unlike its probability, this keeps moving where the model is all but sure."""
    return logits[:, k] - scipy.special.logsumexp(np.delete(logits, k, axis=1), axis=1)
