"""Where in a picture a concept is: the box in which the rows and the columns meet whose hiding lowers it most."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cbmflow.encoders.embedder import Embedder

_BANDS = 5
_LEAST_LOSS = 0.3
"""In standard deviations, beyond what hiding the least telling band costs."""
_LEVEL = 0.5
"""Of the largest loss. A neighbouring band with so much joins the box."""
_SIDE = 200


@dataclass(frozen=True)
class Outline:
    width: int
    height: int
    """The picture's proportions, in the units of `box`."""
    box: tuple[int, int, int, int]
    """Left, top, right and bottom."""


def with_bands_hidden(view: np.ndarray) -> list[np.ndarray]:
    """Each column in turn, and then each row."""
    rows, columns = (np.arange(side) * _BANDS // side for side in view.shape[:2])
    fill = view.mean(axis=(0, 1)).round().astype(view.dtype)
    bands = columns[None, :, None], rows[:, None, None]
    return [np.where(band == number, fill, view) for band in bands for number in range(_BANDS)]


def frame_of(encoder: Embedder, size: tuple[int, int]) -> np.ndarray:
    """For a picture of that size: its proportions, and two corners (x, y) of the part that the backbone is shown.

    Those are found by showing it a picture of their coordinates.
    """
    width, height = (max(2, round(_SIDE * side / max(size))) for side in size)
    ramps = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    view = encoder.view(Image.fromarray(np.dstack([*ramps, ramps[0]]).round().astype(np.uint8)))
    return np.array([(255, 255), view[0, 0, :2], view[-1, -1, :2]]) / 255 * (width, height)


def _span(losses: np.ndarray) -> tuple[float, float]:
    """As shares of the side. All of it, if no band stands out."""
    if losses.max() < _LEAST_LOSS:
        return 0, 1
    weak = np.flatnonzero(losses < _LEVEL * losses.max())
    before, after = weak[weak < losses.argmax()], weak[weak > losses.argmax()]
    return (before.max(initial=-1) + 1) / _BANDS, after.min(initial=_BANDS) / _BANDS


def outline(activations: np.ndarray, frame: np.ndarray) -> Outline | None:
    """From the concept's activation in each view of `with_bands_hidden`. None, if no place stands out."""
    spans = [_span(some.max() - some) for some in activations.reshape(2, _BANDS)]
    if spans == [(0, 1), (0, 1)]:
        return None
    size, start, end = frame
    left, top, right, bottom = (start + np.transpose(spans) * (end - start)).round().astype(int).ravel().tolist()
    return Outline(round(size[0]), round(size[1]), (left, top, right, bottom))
