"""The smallest changes of concepts that would change a decision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PAST = 1e-3
"""How far past the tie a flip goes, in logits."""
_HALVINGS = 50
_MOST_WOKEN = 8
_RIVALS = 12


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
    """The smallest that moves a single concept. Either is None if there is no such change."""


def _steps(z: np.ndarray, slopes: np.ndarray, gaps: np.ndarray, floor: float) -> np.ndarray:
    """Short steps, some for each rival, that close its gap. A row of NaN is a try that failed.

    A concept moves in proportion to its slope, but no lower than the `floor`. Without one, that is the shortest step.
    A concept under the floor must first climb to it for nothing. A few choices of such concepts are tried, so a
    slightly shorter step may exist.
    """
    climb = np.maximum(floor - z, 0)

    def at(rate: np.ndarray, awake: np.ndarray) -> np.ndarray:
        step = rate[:, None] * slopes
        return np.where(climb > 0, np.maximum(step, climb) * awake, np.maximum(step, floor - z))

    def closes(step: np.ndarray) -> np.ndarray:
        return (slopes * (np.maximum(z + step, floor) - np.maximum(z, floor))).sum(axis=1) >= gaps

    def shortest(awake: np.ndarray) -> np.ndarray:
        low, high = np.full(len(gaps), -30.0), np.full(len(gaps), 30.0)
        for _ in range(_HALVINGS):
            enough = closes(at(np.exp(middle := (low + high) / 2), awake))
            low, high = np.where(enough, low, middle), np.where(enough, middle, high)
        return np.where(closes(step := at(np.exp(high), awake))[:, None], step, np.nan)

    worth = np.where((climb > 0) & (slopes > 0), slopes / np.maximum(climb, 1e-12), 0)
    rank, tries = (
        (-worth).argsort(axis=1).argsort(axis=1),
        min(_MOST_WOKEN, int((worth > 0).sum(axis=1).max(initial=0))),
    )
    choices = [*(rank < count for count in range(tries + 1)), *(rank == place for place in range(1, tries))]
    return np.vstack([shortest(choice & (worth > 0)) for choice in choices])


def _lone_steps(z: np.ndarray, slopes: np.ndarray, gaps: np.ndarray, floor: float) -> np.ndarray:
    """(rivals, M): how far each concept alone must move to close each gap, or infinity if it cannot."""
    with np.errstate(divide="ignore"):
        after = np.maximum(z, floor) + gaps[:, None] / slopes
    return np.where(after >= floor, after - z, np.inf)


def smallest_flips(
    z: np.ndarray,
    coef: np.ndarray,
    intercept: np.ndarray,
    classes: Sequence[str],
    concepts: Sequence[str],
    rectified: bool = False,
) -> Flips:
    used, floor = np.flatnonzero(coef.any(axis=0)), 0.0 if rectified else -np.inf
    z, coef = z[used], coef[:, used]
    logits = coef @ np.maximum(z, floor) + intercept
    gaps, slopes = logits.max() - logits + _PAST, coef - coef[logits.argmax()]
    if not len(rivals := np.flatnonzero(slopes.any(axis=1))):
        return Flips(None, None)
    gaps, slopes = gaps[rivals], slopes[rivals]

    def flip(step: np.ndarray) -> Flip | None:
        if not np.isfinite(step).all():
            return None
        moved = np.argsort(-abs(step), kind="stable")[: np.count_nonzero(step)]
        changes = [Change(concepts[used[j]], float(z[j]), float(z[j] + step[j])) for j in moved]
        after = coef @ np.maximum(z + step, floor) + intercept
        return Flip(classes[int(after.argmax())], float(np.linalg.norm(step)), changes)

    lone = _lone_steps(z, slopes, gaps, floor)
    rival, concept = divmod(int(abs(lone).argmin()), len(z))
    one_concept = np.where(np.arange(len(z)) == concept, lone[rival], 0)
    # No step is shorter than it would be without a floor, so only the nearest rivals are searched.
    near = np.argsort(gaps / np.linalg.norm(slopes, axis=1), kind="stable")[:_RIVALS]
    steps = np.vstack([_steps(z, slopes[near], gaps[near], floor), one_concept])
    return Flips(flip(steps[np.nan_to_num(np.linalg.norm(steps, axis=1), nan=np.inf).argmin()]), flip(one_concept))
