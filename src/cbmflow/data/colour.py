"""Embedded colour profiles, applied as a viewer applies them."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_ROUNDING = 2
"""The levels by which the many versions of sRGB differ."""


@lru_cache(maxsize=64)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):  # damaged, or left over from another mode: a viewer ignores it too
        return None
    trial = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * 4))
    change = abs(np.asarray(transform.apply(trial), np.int16) - np.asarray(trial.convert("RGB")))
    return transform if change.max() > _ROUNDING else None


def to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """What the image's profile asks for, unless that is no change. It takes no more than the file's header."""
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode[0] in "1LI" and image.mode != "LAB" else "RGB"
    return _transform(profile, mode) if isinstance(profile, bytes) and profile else None
