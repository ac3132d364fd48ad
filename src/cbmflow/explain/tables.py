"""Tables: their correlated columns, and copies of a row with features replaced."""

from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet, fcluster, linkage
from scipy.spatial.distance import squareform

from cbmflow.explain.masking import Score, ask
from cbmflow.matrices import spans

CORRELATED = 0.9
_NUMBERS_AT_ONCE = 2**22


def as_table(rows: Any, name: str) -> np.ndarray:
    table = np.asarray(rows, dtype=np.float64)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"{name} has shape {table.shape}. Give a table, as (rows, features).")
    if not np.isfinite(table).all():
        raise ValueError(f"{name} holds NaN or infinity. Fill those cells in first.")
    return table


def as_case(x: Any, background: Any) -> tuple[np.ndarray, np.ndarray]:
    """One row (features,), and the table that it is explained against."""
    row, table = as_table(np.reshape(np.asarray(x), (1, -1)), "x")[0], as_table(background, "background")
    if len(row) != table.shape[1]:
        raise ValueError(f"x has {len(row)} values, and background {table.shape[1]} features. Give one of its rows.")
    return row, table


def standardised(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The table in deviations from its means, and those deviations. A constant column has 0 for both."""
    deviation = table.std(axis=0) * (np.ptp(table, axis=0) > 0)
    return (table - table.mean(axis=0)) / np.where(deviation > 0, deviation, np.inf), deviation


def correlated_groups(rows: Any, threshold: float = CORRELATED) -> list[list[int]]:
    """Args: groups of the columns of `rows` merge while they correlate beyond ±`threshold` on average. Merging on any
        one such pair would chain hundreds of unlike concepts together.
    Returns: lists of column numbers, with every column in one.
    Example:
        >>> groups = cbmflow.explain.correlated_groups([[1, 5, -2], [2, 0, -4], [3, 5, -6]])
        >>> assert groups == [[0, 2], [1]]
    """
    z = standardised(as_table(rows, "rows"))[0]
    if z.shape[1] == 1:
        return [[0]]
    distances = squareform(1 - abs(z.T @ z).clip(max=len(z)) / len(z), checks=False)
    labels = fcluster(linkage(distances, "average"), 1 - threshold, "distance")
    return sorted(np.flatnonzero(labels == group).tolist() for group in np.unique(labels))


def groups_around(z: np.ndarray, chosen: list[int]) -> list[list[int]]:
    """Each `chosen` column of a standardised table with all that correlate with it. Groups that overlap are merged."""
    groups = DisjointSet(range(z.shape[1]))
    for row, column in np.argwhere(abs(z[:, chosen].T @ z) > CORRELATED * len(z)).tolist():
        groups.merge(chosen[row], column)
    return [
        sorted(groups.subset(root))
        for root in dict.fromkeys(map(groups.__getitem__, chosen))
        if groups.subset_size(root) > 1
    ]


class Columns:
    """A row whose features can be replaced by the background's mean or, with `average`, by each of its rows in turn."""

    def __init__(self, predict: Score, x: Any, background: Any, average: bool) -> None:
        self._predict = predict
        self._row, table = as_case(x, background)
        self._fills = table if average else table.mean(axis=0, keepdims=True)
        self.count = len(self._row)

    def scores(self, shown: np.ndarray) -> np.ndarray:
        """(n, 1), for each row of `shown` (n, features)."""
        means = []
        for some in spans(len(shown), max(1, _NUMBERS_AT_ONCE // self._fills.size)):
            rows = np.where(shown[some, None], self._row, self._fills)
            means.append(ask(self._predict, rows.reshape(-1, self.count)).reshape(len(rows), -1).mean(axis=1))
        return np.concatenate(means)[:, None]
