"""How new images differ from the training images, told in concepts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.stats import chi2
from scipy.stats import t as student

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import Accuracy
from cbmflow.matrices import Matrix, spans
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.standing import shown_as

LEAST_IMAGES = 10
_LISTED = 10
_LARGE = 0.5
_SURELY = 0.2
_CRITICAL_FALL = 0.1


@dataclass(frozen=True)
class Shift:
    concept: str
    value: float
    """Of its mean, in the training images' standard deviations."""
    low: float
    high: float
    """With `low`, an interval that holds for all the concepts at once 95% of the time."""
    evidence: str = ""

    @property
    def assured(self) -> float:
        return max(self.low, -self.high)


def shifts(
    bottleneck: Bottleneck,
    features: Matrix,
    trained_on: float,
    usual: np.ndarray | float = 0,
    units: np.ndarray | None = None,
) -> list[Shift]:
    """From the `usual` means, which `trained_on` images gave; the surest first.

    Activations are standardised on the training images, so the means of all of those are 0. `units` is as for
    `measures.accuracy`, and the training images are taken to come in groups like these.
    """
    count, powers = features.shape[0], np.zeros((2, len(bottleneck.concepts)))
    for rows in spans(count, 2048):
        z = bottleneck.transform(features[rows]).astype(np.float64)
        powers += z.sum(axis=0), (z**2).sum(axis=0)
    mean = powers[0] / count - usual
    spread = (powers[1] / count - (powers[0] / count) ** 2).clip(min=0)
    variance = spread / (count - 1) + 1 / trained_on
    if units is not None and len(set(units)) < count:
        variance += _from_groups(bottleneck, features, units, spread) * (1 / count + 1 / trained_on)
    margins = student.ppf(1 - 0.025 / len(mean), count - 1) * np.sqrt(variance)
    found = [
        Shift(name, value, value - margin, value + margin, evidence)
        for name, evidence, value, margin in zip(
            bottleneck.concepts, bottleneck.evidence, mean.tolist(), margins.tolist(), strict=True
        )
    ]
    return sorted(found, key=lambda shift: -shift.assured)[:_LISTED]


def _from_groups(bottleneck: Bottleneck, features: Matrix, units: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """For each concept, the covariance of an image with all the others of its unit together.

    Two images of a unit share the variance that is not found within units. Few units hide some of the whole variance,
    so that is taken to be no less than the training images', which is 1. The part within is taken on the low side.
    """
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    within = np.zeros(len(spread))
    for rows in np.split(np.argsort(unit, kind="stable"), np.cumsum(sizes)[:-1]):
        if len(rows) > 1:
            within += (len(rows) - 1) * bottleneck.transform(features[rows[:2048]]).var(axis=0, ddof=1)
    between = (np.maximum(spread, 1) - within / chi2.ppf(0.8, (sizes - 1).sum())).clip(min=0)
    return between * (sizes * (sizes - 1)).sum() / len(units)


def expected(tested: Mapping[str, Accuracy], sizes: Mapping[str, int]) -> tuple[float, float] | None:
    """The accuracy that each class's test result predicts for classes of these `sizes`, and its 95% margin."""
    if not (labels := [label for label in sizes if label in tested]):
        return None
    shares = np.array([sizes[label] for label in labels]) / sum(sizes[label] for label in labels)
    values, margins = np.array([(tested[k].value, (tested[k].high - tested[k].low) / 2) for k in labels]).T
    return float(shares @ values), float(np.linalg.norm(shares * margins))


def _notable(found: list[Shift]) -> str:
    moved = [shift for shift in found if abs(shift.value) >= _LARGE and shift.assured >= _SURELY]
    return ", ".join(
        f"{shown_as(repr(s.concept), s.evidence)} {'rose' if s.value > 0 else 'fell'} by {abs(s.value):.1f}"
        for s in moved[:3]
    )


def update_findings(found: list[Shift], version: int | None) -> Iterator[Finding]:
    if notable := _notable(found):
        yield Finding(
            "drift",
            "warning",
            f"The new images differ from version {version}'s of the same classes: {notable} standard deviations.",
            "Check that they come from where you expect.",
        )


def findings(found: list[Shift], now: Accuracy | None, before: tuple[float, float] | None) -> Iterator[Finding]:
    if notable := _notable(found):
        yield Finding(
            "drift",
            "warning",
            f"These images differ from the training images: {notable} standard deviations.",
            "If another mix of classes does not explain it, label some of these images and add them to the data.",
        )
    if now and before and (fall := before[0] - now.value - np.hypot(before[1], now.high - now.value)) > 0:
        yield Finding(
            "drift",
            "critical" if fall > _CRITICAL_FALL else "warning",
            f"Accuracy is {now.value:.1%} on these images, against {before[0]:.1%} for the same mix of classes in the "
            "model's test split.",
            "Check their labels, then add images like these to the data and train again.",
        )


class DriftCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        result = CheckResult(data={"drift": (found := list[Shift]())})
        if not evidence.arrival:
            return result
        if len(evidence.test) < LEAST_IMAGES:
            result.not_checked = [f"Drift: that takes {LEAST_IMAGES} images."]
        else:
            trained_on = evidence.dataset.counts()["train"] or np.inf
            found += shifts(evidence.model.bottleneck, evidence.test_features, trained_on, units=evidence.units)
        before = expected(evidence.arrival.tested, Counter(item.label for item in evidence.test))
        result.findings += findings(found, evidence.accuracy(), before)
        return result
