"""Which concepts a class's rule may use, and how far unnamed patterns may stand in for names."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import scipy

from cbmflow.matrices import Matrix, UnitRows, spans

if TYPE_CHECKING:
    from cbmflow.method.layer import ConceptLayer

Head = TypeVar("Head")

CORRELATED_ROWS = 5000
"""Enough training images to tell which concepts go together."""
_LEAST_LEAD = 0.1
"""In standard deviations, of a class over the others."""
_MOST_NAMES = 64
_MOST_PATTERNS = 24
_NEIGHBOURS = 0.15
"""As a share of the pool."""
_LEAST_EASE = 0.015
_HALVINGS = 6
_SHARE_OF_MISSED = 0.55
_BESIDE_CONFIRMED = 0.15
_KEENER_IF_CONFIRMED = 0.75
"""Confirmed names are seldom false, so as much of the explanation is true with a few more patterns beside them."""
_ABOUT_AS_WELL = 0.08
"""In log loss."""


@dataclass(frozen=True)
class Present:
    """A layer's activations where they are above the training average, and zero elsewhere."""

    features: Matrix
    layer: ConceptLayer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.features.shape[0], len(self.layer.weight)

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        return self.layer.transform(self.features[rows]).clip(min=0)


@dataclass(frozen=True)
class Attempt(Generic[Head]):
    head: Head
    loss: float
    """The log loss to expect of it."""
    patterns: float
    """The share of its absolute contributions that patterns take from names."""


def class_sums(rows: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return scipy.sparse.eye_array(classes, format="csc")[:, labels] @ rows


def class_means(features: Matrix, labels: np.ndarray) -> np.ndarray:
    """(K, d), for labels from 0 to K - 1."""
    sums = np.zeros((labels.max() + 1, features.shape[1]))
    for rows in spans(len(labels)):
        sums += class_sums(features[rows], labels[rows], len(sums))
    return sums / np.bincount(labels).clip(min=1)[:, None]


def _highest(scores: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    ranks = np.where(among, -scores, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)
    return among & (ranks < count)


def shown(
    features: Matrix, labels: np.ndarray, layer: ConceptLayer, usable: np.ndarray, unnamed: np.ndarray, nec: float
) -> np.ndarray:
    """Of the `usable` (K, M), those that a class shows most: above the average, and more than the others do."""
    means = layer.transform(class_means(features, labels))
    lead = means - (means.sum(axis=0) - means) / max(len(means) - 1, 1)
    usable, room = usable & (means > 0) & (lead >= _LEAST_LEAD), math.ceil(2 * nec)
    names = _highest(lead, usable & ~unnamed, max(_MOST_NAMES, room))
    return names | _highest(lead, usable & unnamed, max(_MOST_PATTERNS, room))


def plausible(own: np.ndarray, activations: np.ndarray) -> np.ndarray:
    """(K, M): what was proposed for a class, as `own` marks, and what goes with that most in the `activations` (n, M).

    A concept that was proposed for no class suits any, and so does any concept for a class that has none of its own.
    """
    if not own.any():
        return ~own
    columns = UnitRows((activations - activations.mean(axis=0)).T)[:]
    likeness = np.stack([(columns @ columns[mine].T).max(axis=1, initial=-1) for mine in own])
    near = _highest(likeness, np.ones_like(own), int(_NEIGHBOURS * len(columns)))
    return own | near | ~own.any(axis=0) | ~own.any(axis=1, keepdims=True)


def for_nameless_classes(usable: np.ndarray, unnamed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A class that can use no name has nothing to prefer to its patterns, so those are reserved for such classes.

    Returns what is then `usable` (K, M), and the patterns (M,) that are left to compete with names.
    """
    nameless = usable[:, ~unnamed].sum(axis=1) == 0
    reserved = unnamed & usable[nameless].any(axis=0)
    return usable & (nameless[:, None] | ~reserved), unnamed & ~reserved


def contribution_sizes(counted: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    """(M,): each concept's absolute contributions to the predicted classes, added up over the rows."""
    return abs(coef[(counted @ coef.T + intercept).argmax(axis=1)] * counted).sum(axis=0)


def with_fewest_patterns(attempt: Callable[[float], Attempt[Head]], blind_loss: float, confirmed: float = 0) -> Head:
    """The best head whose patterns carry less of the decisions than the names leave open.

    They carry more only if the loss would otherwise be far above that of a head which uses them freely.

    `attempt` takes the ease of using a pattern, from 0 for none to 1 for as easily as a name.
    `blind_loss` is the log loss of a head that knows only the classes' sizes.
    `confirmed` is the share of the names that people have confirmed.
    """
    named, easiest = attempt(0.0), attempt(1.0)
    if named.loss <= easiest.loss + _ABOUT_AS_WELL * (1 - _KEENER_IF_CONFIRMED * confirmed):
        return named.head
    missed = min(1.0, (named.loss - easiest.loss) / max(blind_loss - easiest.loss, 1e-6))
    room = max(_SHARE_OF_MISSED * missed, _BESIDE_CONFIRMED * confirmed)
    far_above = 2 * easiest.loss + _ABOUT_AS_WELL / 2
    tried, low, high = [named, easiest], _LEAST_EASE, 1.0
    for _ in range(_HALVINGS if easiest.patterns > room else 0):
        ease = math.sqrt(low * high)
        tried.append(one := attempt(ease))
        if one.loss > far_above or one.patterns <= room:
            low = ease
        else:
            high = ease
    good_enough = [one for one in tried if one.loss <= far_above]
    return min(good_enough, key=lambda one: (max(one.patterns, room), one.loss)).head
