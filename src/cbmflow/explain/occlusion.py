"""Occlusion: hide one region or feature at a time, and report how far the score falls."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmflow.explain.masking import Regions, Score, as_image
from cbmflow.explain.tables import Columns


@dataclass(frozen=True)
class OcclusionResult:
    score: float
    """Of the whole image."""
    drops: np.ndarray
    """How far the score falls when one region alone is hidden: (grid, grid), or (regions,) given `segments`."""
    cells: np.ndarray
    """(height, width): the index of each pixel's region in the flattened `drops`."""
    maps: np.ndarray
    """(outputs - 1, regions): the same for each further output of the score."""


@dataclass(frozen=True)
class TabularOcclusionResult:
    score: float
    drops: np.ndarray
    """(features,): how far the score falls when that feature alone is replaced."""


def lattice(size: tuple[int, ...], grid: int) -> np.ndarray:
    """Each pixel's cell, counted row by row."""
    rows, columns = (np.arange(side) * grid // side for side in size)
    return rows[:, None] * grid + columns


def _one_at_a_time(parts: Regions | Columns) -> tuple[float, np.ndarray]:
    scores = parts.scores(~np.eye(parts.count + 1, parts.count, -1, dtype=bool))
    return float(scores[0, 0]), (scores[0] - scores[1:]).T


def occlude_image(
    score: Score,
    image: Any,
    grid: int = 6,
    batch_size: int = 32,
    *,
    segments: np.ndarray | None = None,
    fill: Any = None,
) -> OcclusionResult:
    """Args: it hides each cell of a `grid` by `grid` lattice, or each of `segments`. The rest are as for `lime_image`.
    Returns: how far the score falls when each region alone is hidden.
    Example:
        >>> occlusion = cbmflow.explain.occlude_image(lambda x: x[:, 0, 0], np.eye(2), grid=2, fill=0)
        >>> assert occlusion.drops.tolist() == [[1, 0], [0, 0]]
    """
    size = as_image(image).shape[:2]
    if segments is None and not 1 <= grid <= min(size):
        raise ValueError(f"grid is {grid}. Give a number from 1 to the image's shorter side, {min(size)}.")
    regions = Regions(score, image, lattice(size, grid) if segments is None else segments, fill, batch_size)
    whole, drops = _one_at_a_time(regions)
    return OcclusionResult(
        whole, drops[0].reshape(grid, grid) if segments is None else drops[0], regions.segments, drops[1:]
    )


def occlude_tabular(predict: Score, x: Any, background: Any, *, average: bool = False) -> TabularOcclusionResult:
    """Args: a feature of the row `x` takes its mean in `background`, or with `average` each of its values there.
    Returns: how far the score of `predict` falls, on average, when each feature alone is replaced.
    Example:
        >>> occlusion = cbmflow.explain.occlude_tabular(lambda rows: rows @ [2, -1], [3, 3], [[0, 0], [2, 2]])
        >>> assert occlusion.drops.tolist() == [4, -2]
    """
    whole, drops = _one_at_a_time(Columns(predict, x, background, average))
    return TabularOcclusionResult(whole, drops[0])
