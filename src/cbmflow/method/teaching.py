"""Train one concept from yes-or-no answers about it, with the teacher's version of it as the prior.

The answers are regressed on the teacher's concept, at a fixed weight, and on the features' main axes, with a ridge.
Every pair of weight and ridge is scored by its leave-one-out error, and the results are averaged by how likely that
error makes them. One of the ridges is infinite, so answers that predict nothing leave the teacher's concept in place.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from cbmflow.method.axes import Axes

_AXES = 256
_WHITENING = 0.25
_FOLDS = 8
_MOST_OF_EACH = 2000
"""More yes or no answers than this add little, and only measure."""
_TEACHER_WEIGHTS = np.array([0, 0.15, 0.3, 0.5])
_RIDGES = np.array([0.1, 0.3, 1, 3, 10, np.inf])
_ODDS_IF_TRUSTED = np.outer([0.05, 0.1, 0.3, 1, 1, 1], [0.02, 0.3, 1, 0.5])
_ODDS_IF_DOUBTED = np.outer([1, 1, 1, 1, 0.3, 0.3], [3, 2, 1, 0.5])
"""Of each ridge and weight, before any answer."""


@dataclass(frozen=True)
class Taught:
    weight: np.ndarray
    """(d,): the concept's row in a layer."""
    scores: np.ndarray
    """For each answered image, its activation in a concept that was trained without its answer."""


class Classroom:
    """The training images that concepts are taught on. A taught concept has a deviation of 1 on them."""

    def __init__(self, features: np.ndarray) -> None:
        self._axes = Axes.of(features, _AXES, _WHITENING)
        self._basis = self._axes.basis / max(float(np.linalg.norm(self._axes.deviations)), 1e-30)
        centred = features - self._axes.centre
        self._covariance = centred.T @ centred / len(centred)

    def teach(
        self,
        prior: np.ndarray,
        trusted: bool,
        features: np.ndarray,
        shows: np.ndarray,
        trains: np.ndarray,
        groups: np.ndarray,
    ) -> Taught:
        """`prior` is the concept's row so far, and `trusted` says whether its name passed a test.

        The other arrays have an entry for each answer. Only those that `trains` marks change the concept.
        """
        centred, odds = features - self._axes.centre, _ODDS_IF_TRUSTED if trusted else _ODDS_IF_DOUBTED
        for side in (shows, ~shows):
            trains = trains & ~(side & ((trains & side).cumsum() > _MOST_OF_EACH))
        # Of the training rows alone, as a product's rounding depends on how many rows it has.
        places, by_teacher = ((centred[trains] @ onto).astype(float) for onto in (self._basis, prior))

        def fit(rows: np.ndarray) -> np.ndarray:
            if len(np.unique(shows[rows])) < 2:
                return prior
            along_axes, of_teacher = _regress(places[rows[trains]], by_teacher[rows[trains]], shows[rows], odds)
            weight = (self._basis @ along_axes + of_teacher * prior).astype(np.float32)
            return weight / max(float(weight @ self._covariance @ weight), 1e-30) ** 0.5

        weight, folds = fit(trains), _folds(shows, trains, groups)
        scores = centred @ weight
        for fold in np.unique(folds[folds >= 0]):
            scores[folds == fold] = centred[folds == fold] @ fit(trains & (folds != fold))
        return Taught(weight, scores)


def _folds(shows: np.ndarray, trains: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whole groups are dealt out in turn, those with a yes first. A group that trains nothing gets -1."""
    dealt = dict.fromkeys([*groups[trains & shows].tolist(), *groups[trains & ~shows].tolist()])
    fold_of = {group: turn % _FOLDS for turn, group in enumerate(dealt)}
    return np.array([fold_of.get(group, -1) for group in groups.tolist()], int)


def _regress(
    places: np.ndarray, by_teacher: np.ndarray, shows: np.ndarray, odds: np.ndarray
) -> tuple[np.ndarray, float]:
    """The weights of the axes, and that of the teacher's concept."""
    count, x = len(shows), places - places.mean(axis=0)
    if count < x.shape[1]:
        spreads, components = np.linalg.eigh(x @ x.T)
    else:
        spreads, directions = np.linalg.eigh(x.T @ x)
        components = x @ directions / np.sqrt(spreads.clip(min=1e-9))
    spreads = spreads.clip(min=0)
    targets = ((shows - shows.mean()) / shows.std())[:, None] - np.outer(
        by_teacher - by_teacher.mean(), _TEACHER_WEIGHTS
    )
    along, squares, errors = components.T @ targets, components**2, []
    for ridge in _RIDGES:
        kept = spreads / (spreads + ridge)
        left_out = (targets - components @ (kept[:, None] * along)) / (1 - 1 / count - squares @ kept)[:, None]
        errors.append((left_out**2).mean(axis=0))
    shares = softmax(np.log(odds) - count / 2 * np.log(np.maximum(errors, 1e-12)))
    mixed = ((shares @ along.T) / (spreads + _RIDGES[:, None])).sum(axis=0)
    return x.T @ (components @ mixed), float(shares.sum(axis=0) @ _TEACHER_WEIGHTS)
