"""How true a name is: the chance that its activation is higher in an image that shows it than in one that does not.

That is the area under the ROC curve. 0.5 is chance.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

TRUE_FROM = 0.7
LEAST_ANSWERS = 24
_LEAST_OF_EACH = 3
_ENOUGH_OF_EACH = 12
"""A name that so many yes and no answers do not bear out has failed."""
_Z = 1.96
_RETRAINING = 0.09**2
"""The variance that more answers do not remove: the concept that is kept is not quite the one that was measured."""
_LEAST_VARIANCE = 0.005**2
_GRID = np.linspace(0, 1, 2001)


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Truth:
    by: Literal["person", "model"]
    """Who gave the answers."""
    yes: int
    no: int
    overall: Estimate | None
    """None without both a yes and a no."""
    within_classes: Estimate | None
    """Among pairs of images of one class. Near 0.5, the concept is little more than the class in disguise."""

    @property
    def outcome(self) -> Literal["holds", "fails", "open"]:
        fewer = min(self.yes, self.no)
        if not self.overall or self.yes + self.no < LEAST_ANSWERS or fewer < _LEAST_OF_EACH:
            return "open"
        if self.overall.value >= TRUE_FROM and self.overall.low > 0.5:
            return "holds"
        return "fails" if fewer >= _ENOUGH_OF_EACH or self.overall.high < TRUE_FROM else "open"

    def __str__(self) -> str:
        kind = "model-labelled answers" if self.by == "model" else "answers"
        answers = f"{self.yes} yes and {self.no} no {kind}"
        if not self.overall:
            return f"truth unknown, from {answers}"
        within = f", {self.within_classes} within classes" if self.within_classes else ""
        return f"truth {self.overall}{within}, from {answers}"


@dataclass(frozen=True)
class Answered:
    """The answers about one concept. The arrays have an entry for each."""

    shows: np.ndarray
    """True for a yes."""
    weights: np.ndarray
    """How many images each stands for, where some classes were asked about more often than others."""
    groups: np.ndarray
    """Images of one group, such as copies, count as one."""
    classes: np.ndarray
    """They only measure, and never train."""

    def __getitem__(self, rows: np.ndarray) -> "Answered":
        return Answered(self.shows[rows], self.weights[rows], self.groups[rows], self.classes[rows])

    def effective(self) -> float:
        """As how many independent answers of equal weight they count."""
        totals = np.bincount(np.unique(self.groups, return_inverse=True)[1], self.weights)
        return float(totals.sum() ** 2 / (totals**2).sum())


def _area(scores: np.ndarray, answers: Answered) -> float:
    levels, level = np.unique(scores, return_inverse=True)
    yes, no = (np.bincount(level, answers.weights * side, len(levels)) for side in (answers.shows, ~answers.shows))
    return float(yes @ (no.cumsum() - no / 2) / (yes.sum() * no.sum()))


def _variance(answers: Answered) -> np.ndarray:
    """For each truth on the grid, by Newcombe (2006), as a multiple of truth * (1 - truth)."""
    yes, no = answers[answers.shows].effective(), answers[~answers.shows].effective()
    return (1 + ((yes + no) / 2 - 1) * ((1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID))) / (yes * no)


def _estimate(scores: np.ndarray, answers: Answered, strata: np.ndarray) -> Estimate | None:
    """Over the pairs that share a stratum. The interval holds every truth that could well give such a value."""
    both = np.intersect1d(strata[answers.shows], strata[~answers.shows])
    if not len(both):
        return None
    parts = [(scores[rows], answers[rows]) for rows in (strata == stratum for stratum in both)]
    pairs = np.array([some.weights[some.shows].sum() * some.weights[~some.shows].sum() for _, some in parts])
    shares = pairs / pairs.sum()
    value = float(shares @ [_area(*part) for part in parts])
    variance = _GRID * (1 - _GRID) * (shares**2 @ np.array([_variance(some) for _, some in parts]) + _RETRAINING)
    margins = _Z * np.sqrt(variance + _LEAST_VARIANCE)
    low = _GRID[_GRID + margins >= value].min()
    # A fold lacks some of the answers, so its concept is a little worse than the one that is kept.
    high = min(1, value + np.interp((low + value) / 2, _GRID, margins))
    high = max(high, _GRID[_GRID - margins <= value].max())
    return Estimate(*(round(float(figure), 4) for figure in (value, min(low, value), high)))


def measure(scores: np.ndarray, answers: Answered, by: Literal["person", "model"] = "person") -> Truth:
    """No answer may have trained its own score, or have been asked for because of it."""
    overall, within = (_estimate(scores, answers, strata) for strata in (0 * answers.classes, answers.classes))
    return Truth(by, int(answers.shows.sum()), int((~answers.shows).sum()), overall, within)
