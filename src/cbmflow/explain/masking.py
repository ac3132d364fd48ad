"""Ask a model about copies of an image with regions hidden."""

from collections.abc import Callable
from typing import Any

import numpy as np
from skimage.segmentation import slic

from cbmflow.matrices import spans

Score = Callable[[np.ndarray], Any]
"""From a batch of inputs to scores (n,). For images it may give (n, outputs), of which the first is explained."""


def ask(score: Score, inputs: np.ndarray, several: bool = False) -> np.ndarray:
    """(n, outputs) float64."""
    scores = np.asarray(score(inputs), dtype=np.float64)
    if scores.shape[:1] != inputs.shape[:1] or scores.ndim > 2 or (scores.size != len(inputs) and not several):
        raise ValueError(
            f"The model gave scores of shape {scores.shape} for {len(inputs)} inputs. It must give one score for each; "
            "choose a class, as in lambda x: model.predict_proba(x)[:, 1]."
        )
    if not np.isfinite(scores).all():
        raise ValueError("The model gave a score that is NaN or infinite. Explain a score that is always finite.")
    return scores.reshape(len(inputs), -1)


def with_opposites(shown: np.ndarray) -> np.ndarray:
    """Each row of on and off, followed by its opposite."""
    return np.stack([shown, ~shown], axis=1).reshape(-1, shown.shape[1])


def superpixels(image: np.ndarray) -> np.ndarray:
    """About 25 regions that follow the edges of `image`. SLIC starts from a grid, so it draws no random number.

    Returns: (height, width), the number of each pixel's region.
    Example:
        >>> segments = cbmflow.explain.superpixels(np.zeros((50, 50, 3), np.uint8))
        >>> assert segments.shape == (50, 50) and segments.max() == 24
    """
    image = np.atleast_3d(image)
    colours = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]  # SLIC's scale is that of Lab
    return slic(colours, n_segments=25, compactness=20, sigma=1, start_label=0)


class Regions:
    """An image whose regions can be painted over with `fill`: a colour, another image, or else its mean colour."""

    def __init__(self, score: Score, image: Any, segments: np.ndarray | None, fill: Any, batch_size: int) -> None:
        self._score, self._image, self._batch_size = score, as_image(image), batch_size
        segments = superpixels(self._image) if segments is None else np.asarray(segments)
        if segments.shape != self._image.shape[:2]:
            raise ValueError(f"segments is {segments.shape}. Give one region number a pixel: {self._image.shape[:2]}.")
        self.segments = np.unique(segments, return_inverse=True)[1].reshape(segments.shape)
        self.count = int(self.segments.max()) + 1
        if fill is None:
            fill = self._image.mean(axis=(0, 1))
            fill = fill if self._image.dtype.kind == "f" else fill.round()
        self._fill = np.broadcast_to(fill, self._image.shape).astype(self._image.dtype)
        self._places = np.broadcast_to(self.segments[..., None], np.atleast_3d(self._image).shape)
        self._places = self._places.reshape(self._image.shape)

    def scores(self, shown: np.ndarray) -> np.ndarray:
        """(n, outputs), for each row of `shown` (n, regions)."""
        batches = (shown[rows].take(self._places, axis=1) for rows in spans(len(shown), self._batch_size))
        return np.concatenate([ask(self._score, np.where(masks, self._image, self._fill), True) for masks in batches])


def as_image(image: Any) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim not in (2, 3) or (image.ndim == 3 and image.shape[2] > 4):
        raise ValueError(f"The image has shape {image.shape}. Give one image, as (height, width, channels).")
    return image
