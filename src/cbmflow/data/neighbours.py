"""The nearest rows of a matrix to each of its rows, at a cost that grows with n log n however alike they are."""

from collections.abc import Iterator

import numpy as np

from cbmflow.matrices import spans

_LEAF = 768
_TREES = 4


def nearest_rows(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `points` (n, d), up to `count` others, nearest first, and their distances: both (n, count).

    It is exact for a few hundred points. More are halved at random until they are that few, several times over, which
    seldom parts two points every time if they are much nearer to each other than to the rest.
    """
    count, rng = min(count, len(points) - 1), np.random.default_rng(0)
    trees = _TREES if len(points) > _LEAF else 1
    others = np.empty((len(points), trees, count), dtype=np.intp)
    squares = np.empty(others.shape, dtype=points.dtype)
    for tree in range(trees):
        for rows in _leaves(points, np.arange(len(points)), rng):
            leaf = points[rows] - points[rows[0]]  # alike points would lose their differences to rounding
            lengths = np.einsum("ij,ij->i", leaf, leaf)
            table = leaf @ (-2 * leaf.T)
            table += lengths
            np.fill_diagonal(table, np.inf)
            best = table.argmin(axis=1)[:, None] if count == 1 else table.argpartition(count - 1, axis=1)[:, :count]
            others[rows, tree] = rows[best]
            squares[rows, tree] = np.take_along_axis(table, best, axis=1) + lengths[:, None]

    others, squares = _sorted_by(others, others, squares)
    squares[:, 1:][others[:, 1:] == others[:, :-1]] = np.inf  # found in several trees
    others, squares = _sorted_by(squares, others, squares)
    return others[:, :count], np.sqrt(squares[:, :count].clip(0))


def _leaves(points: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rows
        return
    weights = rng.normal(size=32).astype(points.dtype)
    direction = (weights - weights.mean()) @ points[rng.choice(rows, len(weights))]
    along = np.concatenate([points[rows[some]] @ direction for some in spans(len(rows))])
    for half in np.array_split(rows[np.argsort(along, kind="stable")], 2):
        yield from _leaves(points, half, rng)


def _sorted_by(keys: np.ndarray, others: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's findings as one row, in the order of `keys`."""
    shape = len(keys), -1
    order = keys.reshape(shape).argsort(axis=1, kind="stable")
    return np.take_along_axis(others.reshape(shape), order, 1), np.take_along_axis(squares.reshape(shape), order, 1)
