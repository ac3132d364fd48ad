"""Whether two images show the same pixels, though one may be mirrored, cropped or in another light."""

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter
from skimage.feature import match_template

_SIDE = 64
_MIDDLE = 0.6
_SCALES = 1.07 ** np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5])
_LEAST_MATCH = 0.75


def _detail(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    grey = np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)
    return gaussian_filter(grey, 0.6) - gaussian_filter(grey, 2)


def share_pixels(one: Image.Image, other: Image.Image) -> bool:
    """The fine detail in the middle of one is looked for all over the other. Two textures never match so."""
    one, other = (ImageOps.contain(image.convert("L"), (3 * _SIDE, 3 * _SIDE)) for image in (one, other))
    whole = _detail(other, (_SIDE, _SIDE))
    for scale in _SCALES:
        side = round(_SIDE * scale)
        margin = round(side * (1 - _MIDDLE) / 2)
        middle = _detail(one, (side, side))[margin:-margin, margin:-margin]
        if any(match_template(whole, each).max() >= _LEAST_MATCH for each in (middle, middle[:, ::-1])):
            return True
    return False
