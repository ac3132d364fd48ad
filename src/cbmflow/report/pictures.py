"""Photos and the maps drawn over them, as data URIs. They are made from pixels alone, so they carry no metadata."""

import functools
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import distance_transform_edt
from skimage.segmentation import find_boundaries

from cbmflow.explain.occlusion import lattice
from cbmflow.report.thumbnails import data_uri

_LABELLED_REGIONS = 4
_SIDE, _HEIGHT = 300, 345
"""Of the square that a picture is fitted into, and of that with the scale beneath it."""
_SCALE = 18, 306, 282, 317
"""Left, top, right and bottom."""
_OPACITY = 0.62

Pixels = tuple[np.ndarray, np.ndarray]
"""What the backbone saw, and its superpixels."""


def case_pictures(case: Mapping[str, Any], pixels: Pixels, photos: bool) -> dict[str, Any]:
    """Without `photos` every map is on the occlusion grid, since superpixels trace the photo's outlines."""
    view, segments = pixels
    drops = np.array(case["occlusion"]["drops"])
    cells = lattice(segments.shape, len(drops))
    if not photos:
        maps = [_heat_map(None, cells, np.array(found["drops"])) for found in case["concept_maps"]]
        return {"occlusion": _heat_map(None, cells, drops.ravel()), "concepts": maps}
    weights = np.array([region["weight"] for region in case["lime"]["regions"]])
    names = {index: chr(ord("A") + rank) for rank, index in enumerate(case["lime"]["top"])}

    def concept_map(found: Mapping[str, Any]) -> str:
        """LIME's where that fits, and else occlusion's, which needs no fit."""
        regions, values = (segments, found["weights"]) if found["fits"] else (cells, found["drops"])
        return _heat_map(view, regions, np.array(values))

    return {
        "photo": _uri(_on_a_canvas(Image.fromarray(view).resize(_fitted(segments), Image.Resampling.BICUBIC))),
        "lime": _heat_map(view, segments, weights, names),
        "occlusion": _heat_map(view, cells, drops.ravel()),
        "concepts": [concept_map(found) for found in case["concept_maps"]],
    }


def _fitted(regions: np.ndarray) -> tuple[int, int]:
    height, width = (max(1, round(_SIDE * side / max(regions.shape))) for side in regions.shape)
    return width, height


def _on_a_canvas(picture: Image.Image) -> Image.Image:
    canvas = Image.new("RGB", (_SIDE, _HEIGHT), "white")
    canvas.paste(picture, ((_SIDE - picture.width) // 2, (_SIDE - picture.height) // 2))
    return canvas


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _colours(shares: np.ndarray) -> np.ndarray:
    """From red at -1 to blue at 1."""
    return matplotlib.colormaps["RdBu"]((shares + 1) / 2, bytes=True)[..., :3]


def _heat_map(
    view: np.ndarray | None, regions: np.ndarray, values: np.ndarray, names: Mapping[int, str] | None = None
) -> str:
    size, limit = _fitted(regions), float(abs(values).max()) or 1.0
    regions = np.asarray(Image.fromarray(regions.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
    grey = Image.new("L", size, 230) if view is None else Image.fromarray(view).convert("L").resize(size)
    grey.paste(255, mask=Image.fromarray(find_boundaries(regions, mode="thick")))
    picture = Image.blend(grey.convert("RGB"), Image.fromarray(_colours(values / limit)[regions]), _OPACITY)
    for index, name in (names or dict.fromkeys(np.argsort(-abs(values))[:_LABELLED_REGIONS].tolist(), "")).items():
        _label(picture, regions == index, f"{name}\n{values[index]:+z.1f}".strip())
    _add_scale(canvas := _on_a_canvas(picture), limit)
    return _uri(canvas)


def _label(picture: Image.Image, region: np.ndarray, text: str) -> None:
    """Deepest in the region, but wholly within the picture."""
    depth = distance_transform_edt(np.pad(region[::2, ::2], 1))[1:-1, 1:-1]
    row, column = divmod(int(depth.argmax()), depth.shape[1])
    draw, style = ImageDraw.Draw(picture), dict[str, Any](font=_font(16), anchor="mm", align="center", spacing=-3)
    left, top, right, bottom = draw.textbbox((0, 0), text, stroke_width=2, **style)
    place = np.clip([2 * column, 2 * row], [-left, -top], [picture.width - right, picture.height - bottom])
    draw.text(tuple(place), text, "black", stroke_width=2, stroke_fill="white", **style)


def _add_scale(canvas: Image.Image, limit: float) -> None:
    left, top, right, bottom = _SCALE
    ramp = Image.fromarray(_colours(np.linspace(-1, 1, right - left))[None]).resize((right - left, bottom - top))
    canvas.paste(Image.blend(Image.new("RGB", ramp.size, "white"), ramp, _OPACITY), (left, top))
    (draw := ImageDraw.Draw(canvas)).rectangle(_SCALE, outline="black")
    for tick in MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(-limit, limit):
        if abs(tick) <= limit:
            x, text = round(left + (tick / limit + 1) / 2 * (right - left)), f"{tick:zg}".replace("-", "\N{MINUS SIGN}")
            draw.line((x, bottom, x, bottom + 3), "black")
            half = draw.textlength(text, _font(14)) / 2
            draw.text((min(max(x, half), _SIDE - half), bottom + 6), text, "black", _font(14), anchor="ma")


def _uri(picture: Image.Image) -> str:
    picture.save(out := io.BytesIO(), "JPEG", quality=80)
    return data_uri("jpeg", out.getvalue())
