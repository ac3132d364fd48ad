"""Files that keep their levels in 16 or 32 bits. A sensor often fills only 8, 10, 12 or 14 of them."""

import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from cbmflow.logs import log

FULL_DEPTH = 16
_DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
_DEEP_COLOURS = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_HOT_PIXELS = 0.01


def top_level(depth: int) -> int:
    return (1 << depth) - 1


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def has_deep_colours(image: Image.Image) -> bool:
    """Whether it is a colour file of 16 bits that is not yet loaded. Loading keeps only each level's high byte."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and all(_DEEP_COLOURS.fullmatch(_raw_mode(tile)) for tile in tiles))


def opened_again(image: Image.Image) -> ImageFile.ImageFile:
    """Of a file that is not yet loaded."""
    assert isinstance(image, ImageFile.ImageFile) and image.fp
    return Image.open(image.fp)


def colour_levels(image: Image.Image) -> np.ndarray:
    """Of an image that `has_deep_colours`. Read in the other byte order, it gives the low bytes."""
    high, low = opened_again(image), opened_again(image)
    for place, tile in enumerate(low.tile):
        swapped = _raw_mode(tile)[:-1] + _OTHER_ORDER[_raw_mode(tile)[-1]]
        low.tile[place] = tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
    return np.asarray(high, np.uint16) << 8 | np.asarray(low)


def grey_levels(image: Image.Image) -> np.ndarray:
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > top_level(FULL_DEPTH):
        raise ValueError("its pixels are floating-point, negative or over 16 bits, and so have no fixed range")
    return levels


def declared_depth(image: Image.Image) -> int | None:
    """Only a TIFF can say that it has 12 bits."""
    return 12 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else None


def is_white_at_zero(image: Image.Image) -> bool:
    """Pillow leaves the levels of such a TIFF as they are stored, if it has more than 8 bits."""
    return getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0


def is_deep(image: Image.Image) -> bool:
    """Whether its header leaves open which level is white."""
    return has_deep_colours(image) or (image.mode[0] in "IF" and not declared_depth(image))


def least_depth(levels: np.ndarray) -> int:
    """The fewest bits that hold them. Transparency does not count."""
    peak = (levels[..., :3] if levels.ndim == 3 else levels).max()
    return next(depth for depth in _DEPTHS if peak <= top_level(depth))


def eight_bits(levels: np.ndarray, depth: int, inverted: bool = False) -> np.ndarray:
    """Levels beyond `depth` are cut off."""
    top = top_level(depth)
    if depth < FULL_DEPTH and (levels[..., :3] > top if levels.ndim == 3 else levels > top).mean() > _HOT_PIXELS:
        _warn_once_of_clipping(depth)
    black, white = (top, 0) if inverted else (0, top)
    scale = 255 * (np.arange(top_level(FULL_DEPTH) + 1) - black) / (white - black)
    return scale.round().clip(0, 255).astype(np.uint8)[levels]


@cache
def _warn_once_of_clipping(depth: int) -> None:
    log.warning(
        "An image has levels over %d, which are cut off, as images are scaled from %d bits. Convert it to that depth, "
        "or train with a higher data.bit_depth.",
        top_level(depth),
        depth,
    )


def depth_of_data(needed: Iterable[int | None], setting: int | None) -> int:
    """The one depth that a data set is scaled from, given what each of its deep images needs."""
    return setting or max(filter(None, needed), default=FULL_DEPTH)


def depth_notes(needed: dict[str, int], setting: int | None) -> list[str]:
    """`needed` is the least depth of each deep image, by path."""
    if not needed or setting:
        return []
    depth, usual = depth_of_data(needed.values(), None), sorted(needed.values())[(len(needed) - 1) * 9 // 10]
    notes = []
    if depth < FULL_DEPTH:
        notes.append(
            f"No level is over {top_level(depth):,}, so the files of 16 or 32 bits are scaled from {depth} bits, in "
            "training and in prediction."
        )
    if usual <= depth - 4:
        notes.append(
            f"Most images will be nearly black, as they fit {usual} bits, while {max(needed, key=needed.__getitem__)} "
            f"needs {depth}. If that is a fault, use --set data.bit_depth={usual}."
        )
    return notes
