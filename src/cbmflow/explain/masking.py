"""Ask a model about copies of an image with parts hidden."""

from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np

Score = Callable[[np.ndarray], np.ndarray]
"""From images (n, height, width, 3), as bytes, to scores (n,)."""


def score_hidden(score: Score, image: np.ndarray, masks: Iterable[np.ndarray], batch_size: int) -> np.ndarray:
    """Score `image` once per (height, width) mask, with the masked pixels set to the image's mean colour."""
    fill = image.mean(axis=(0, 1)).round().astype(image.dtype)
    masks = iter(masks)
    scores = []
    while batch := list(islice(masks, batch_size)):
        scores.append(np.asarray(score(np.where(np.stack(batch)[..., None], fill, image)), dtype=np.float64))
    return np.concatenate(scores)
