"""LIME over superpixels."""

from dataclasses import dataclass

import numpy as np
from skimage.segmentation import slic

from cbmflow.explain.masking import Score, score_hidden

_RIDGE = 0.01


@dataclass(frozen=True)
class LimeResult:
    segments: np.ndarray
    """(height, width): the index of each pixel's superpixel."""
    weights: np.ndarray
    """What showing each superpixel adds to the score, in the local linear fit."""
    r2: float
    """The weighted R-squared of that fit, each sample predicted with itself left out."""
    samples: int
    effective_samples: float
    kernel_width: float
    seed: int


def lime_image(
    score: Score,
    image: np.ndarray,
    samples: int = 160,
    segments: np.ndarray | None = None,
    seed: int = 0,
    batch_size: int = 32,
) -> LimeResult:
    """Hide random halves of the superpixels, and fit a weighted ridge regression of the score on which were shown.

    The first sample is the image itself. A sample's weight is ``exp(-d**2 / width**2)``, where d squared is the share
    of superpixels hidden and the width is the median d.
    """
    if segments is None:
        segments = slic(image, n_segments=25, compactness=20, sigma=1, start_label=0)
    regions = np.unique(segments, return_inverse=True)[1].reshape(image.shape[:2])
    shown = np.random.default_rng(seed).random((samples, regions.max() + 1)) < 0.5
    shown[0] = True
    scores = score_hidden(score, image, (~row[regions] for row in shown), batch_size)

    distances = np.sqrt(1 - shown.mean(axis=1))
    width = float(np.median(distances)) or 1.0
    kernel = np.exp(-((distances / width) ** 2))
    root = np.sqrt(kernel)
    x = (shown - np.average(shown, axis=0, weights=kernel)) * root[:, None]
    y = (scores - np.average(scores, weights=kernel)) * root
    fit = np.linalg.solve(x.T @ x + _RIDGE * np.eye(x.shape[1]), x.T)
    weights = fit @ y
    leverage = np.einsum("ij,ji->i", x, fit) + kernel / kernel.sum()
    left_out = (y - x @ weights) / (1 - leverage)
    r2 = float(1 - left_out @ left_out / (y @ y)) if np.ptp(scores) else 0.0
    return LimeResult(regions, weights, r2, samples, float(kernel.sum() ** 2 / (kernel @ kernel)), width, seed)
