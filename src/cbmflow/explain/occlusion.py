"""Occlusion over a grid of image regions."""

from dataclasses import dataclass

import numpy as np

from cbmflow.explain.masking import Score, score_hidden


@dataclass(frozen=True)
class OcclusionResult:
    score: float
    """Of the whole image."""
    drops: np.ndarray
    """(grid, grid): how far the score falls when that cell alone is hidden."""
    cells: np.ndarray
    """(height, width): the index of each pixel's cell in the flattened `drops`."""


def occlude_image(score: Score, image: np.ndarray, grid: int = 6, batch_size: int = 32) -> OcclusionResult:
    """Hide one cell of a `grid` by `grid` lattice at a time."""
    rows, columns = (np.arange(size) * grid // size for size in image.shape[:2])
    cells = rows[:, None] * grid + columns
    scores = score_hidden(score, image, (cells == cell for cell in range(-1, grid * grid)), batch_size)
    return OcclusionResult(float(scores[0]), (scores[0] - scores[1:]).reshape(grid, grid), cells)
