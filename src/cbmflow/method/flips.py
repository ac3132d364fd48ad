"""The smallest changes of concepts that would change a decision. The head is linear, so they are exact."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PAST = 1e-3
"""How far past the tie a flip goes, in logits."""


@dataclass(frozen=True)
class Change:
    concept: str
    before: float
    after: float


@dataclass(frozen=True)
class Flip:
    label: str
    """The answer after it."""
    distance: float
    """The Euclidean length of the changes, in standard deviations."""
    changes: list[Change]
    """Largest first."""


@dataclass(frozen=True)
class Flips:
    smallest: Flip | None
    one_concept: Flip | None
    """The smallest that moves a single concept. Both are None if no concept has a weight."""


def smallest_flips(
    z: np.ndarray, coef: np.ndarray, intercept: np.ndarray, classes: Sequence[str], concepts: Sequence[str]
) -> Flips:
    logits = coef @ z + intercept
    gaps, slopes = logits.max() - logits + _PAST, coef - coef[logits.argmax()]
    if not len(rivals := np.flatnonzero(slopes.any(axis=1))):
        return Flips(None, None)
    gaps, slopes = gaps[rivals], slopes[rivals]

    def along(rival: int, direction: np.ndarray) -> Flip:
        step = direction * gaps[rival] / (direction @ slopes[rival])
        moved = np.argsort(-abs(step), kind="stable")[: np.count_nonzero(step)]
        changes = [Change(concepts[j], float(z[j]), float(z[j] + step[j])) for j in moved]
        return Flip(classes[int((logits + coef @ step).argmax())], float(np.linalg.norm(step)), changes)

    nearest = int((gaps / np.linalg.norm(slopes, axis=1)).argmin())
    rival, concept = divmod(int((abs(slopes) / gaps[:, None]).argmax()), len(z))
    return Flips(along(nearest, slopes[nearest]), along(rival, (np.arange(len(z)) == concept).astype(float)))
