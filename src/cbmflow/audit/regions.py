"""The LIME map of a case: the finest division of the image over which the map passes its checks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.ndimage import gaussian_filter
from skimage.color import rgb2lab
from skimage.segmentation import slic

from cbmflow import explain
from cbmflow.explain.masking import Score
from cbmflow.explain.settling import LEAST_R2

_COUNTS = (12, 6, 4)
_PIECES = 100
_COLOUR_A_SIDE = 150
"""A step across the whole image counts as much as this difference in Lab."""
_PAIRS = 16
_STEPS = 7
_LEFT_IF_FADED = 0.3
_BLUR = 0.05
"""As a share of the side."""


@dataclass(frozen=True)
class RegionMap:
    lime: explain.LimeResult
    curves: explain.DeletionResult
    hidden: str
    """How a region was hidden, in words."""
    fill: np.ndarray | None


def divisions(view: np.ndarray) -> Iterator[np.ndarray]:
    """Ever coarser, each by joining regions of the one before that lie near each other and look alike."""
    pieces = slic(view, n_segments=_PIECES, compactness=20, sigma=1, start_label=0)
    pieces = np.unique(pieces, return_inverse=True)[1].reshape(pieces.shape)
    planes = [*np.moveaxis(rgb2lab(view), 2, 0), *np.indices(pieces.shape) * _COLOUR_A_SIDE / max(pieces.shape)]
    sums = [np.bincount(pieces.ravel(), plane.ravel()) for plane in planes]
    if len(means := np.column_stack(sums) / np.bincount(pieces.ravel())[:, None]) <= _COUNTS[0]:
        yield pieces
        return
    tree = linkage(means, "ward")
    for count in _COUNTS:
        yield cut_tree(tree, count)[pieces, 0]


def _fills(view: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """A flat patch can startle a network more than the loss of what was there. These change the image less."""
    yield "faded", (_LEFT_IF_FADED * view + (1 - _LEFT_IF_FADED) * view.mean(axis=(0, 1))).round().astype(view.dtype)
    yield "blurred", gaussian_filter(view, _BLUR * max(view.shape), axes=(0, 1))


def map_that_holds(score: Score, view: np.ndarray, samples: int, seed: int) -> RegionMap:
    """If none passes, it is the coarsest, with its doubts. `score` should remember, as few regions repeat samples."""

    def tested(segments: np.ndarray, hidden: str = "painted over", fill: np.ndarray | None = None) -> RegionMap:
        lime = explain.lime_image(score, view, samples, segments, seed, fill=fill, pairs=_PAIRS)
        steps = min(_STEPS, len(lime.weights))
        curves = explain.deletion_curves(score, view, lime.segments, lime.weights, steps, seed=seed, fill=fill)
        if min(curves.deletion_gain, curves.insertion_gain) <= 0:
            lime = replace(lime, doubts=[*lime.doubts, "its order of the regions does no better than a random one"])
        return RegionMap(lime, curves, hidden, fill)

    def fits(segments: np.ndarray) -> bool:
        """More samples settle a map, but do not make a sum fit."""
        trial = explain.lime_image(score, view, min(samples, 4 * _PAIRS), segments, seed, pairs=_PAIRS)
        return trial.left_out_r2 >= LEAST_R2

    def tries() -> Iterator[RegionMap]:
        yield from map(tested, filter(fits, finer))
        yield (painted := tested(coarsest))
        for hidden, fill in _fills(view):
            # Otherwise it would show what the fill does, and not what the image does.
            if (found := tested(coarsest, hidden, fill)).lime.weights @ painted.lime.weights > 0:
                yield found

    *finer, coarsest = divisions(view)
    return next((found for found in tries() if not found.lime.doubts), None) or tested(coarsest)
