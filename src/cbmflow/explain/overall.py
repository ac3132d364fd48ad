"""Explanations of a whole model: permutation importance and partial dependence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmflow.explain.masking import Score, ask
from cbmflow.explain.tables import as_table, correlated_groups


@dataclass(frozen=True)
class Importance:
    features: list[int]
    drop: float
    """How far the mean score falls when these features are shuffled together."""
    low: float
    high: float
    """With `low`, a 95% interval over the rows."""


@dataclass(frozen=True)
class Dependence:
    feature: int
    values: np.ndarray
    scores: np.ndarray
    """The mean score with the feature set to each value in every row."""


def permutation_importance(
    score: Score, rows: Any, groups: Sequence[Sequence[int]] | None = None, repeats: int = 5, seed: int = 0
) -> list[Importance]:
    """Shuffle each group of features among the `rows`, `repeats` times.

    Args:
        score: is given all the rows in order, and says how good each answer is, as ``model.predict(X) == y`` does.
        groups: default to the correlated features, as one that is shuffled alone hides behind the others.
    Returns: each group's fall in the mean score, most important first.
    Example:
        >>> X = np.random.default_rng(0).normal(size=(50, 3))
        >>> found = cbmflow.explain.permutation_importance(lambda rows: (rows[:, 1] > 0) == (X[:, 1] > 0), X)
        >>> assert found[0].features == [1]
    """
    table, rng = as_table(rows, "rows"), np.random.default_rng(seed)
    if repeats < 1 or len(table) < 2:
        raise ValueError("Permutation importance needs at least two rows and one repeat.")
    shuffled, before, found = table.copy(), ask(score, table.copy())[:, 0], []
    for group in map(list, correlated_groups(table) if groups is None else groups):
        drops = np.zeros(len(table))
        for _ in range(repeats):
            shuffled[:, group] = rng.permutation(table[:, group])
            drops += (before - ask(score, shuffled)[:, 0]) / repeats
        shuffled[:, group] = table[:, group]
        mean, margin = float(drops.mean()), float(1.96 * drops.std(ddof=1) / np.sqrt(len(drops)))
        found.append(Importance(group, mean, mean - margin, mean + margin))
    return sorted(found, key=lambda importance: -importance.drop)


def partial_dependence(predict: Score, rows: Any, feature: int, points: int = 20) -> Dependence:
    """Args: column `feature` of `rows` is swept from its 5th to its 95th percentile. The others stay as they are.
    Returns: `points` values of the feature, and the mean of `predict` at each.
    Example:
        >>> curve = cbmflow.explain.partial_dependence(lambda rows: 2 * rows[:, 0], [[0, 7], [100, 9]], 0, points=3)
        >>> assert np.allclose(curve.values, [5, 50, 95]) and np.allclose(curve.scores, [10, 100, 190])
    """
    table = as_table(rows, "rows").copy()
    low, high = np.percentile(table[:, feature], [5, 95])
    values, scores = np.linspace(low, high, points), []
    for value in values:
        table[:, feature] = value
        scores.append(ask(predict, table).mean())
    return Dependence(feature, values, np.array(scores))
