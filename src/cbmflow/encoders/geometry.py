"""A resize and a central crop, from a description in JSON."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
OFFSETS = ("rounded", "floored")


@cache
def trial_images() -> list[Image.Image]:
    """Grainy, so that a shift by one pixel shows, and of sizes that round in different ways."""
    rng = np.random.default_rng(0)
    grains = (Image.fromarray(rng.integers(30, 226, (60, 80, 3), dtype=np.uint8)) for _ in range(5))
    sizes = (403, 301), (297, 431), (500, 333), (353, 480), (371, 310)
    return [grain.resize(size, Image.Resampling.BICUBIC) for grain, size in zip(grains, sizes, strict=True)]


def fitted(description: dict[str, Any], image: Image.Image) -> Image.Image:
    size, (height, width) = description["resize"], description["crop"]
    if isinstance(size, int):  # of the shorter side
        size = [int(size * side / min(image.size)) for side in (image.height, image.width)]
    image = image.resize(size[::-1], Image.Resampling[description["interpolation"].upper()])
    whole = round if description["offset"] == "rounded" else int
    left, top = whole((image.width - width) / 2), whole((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
