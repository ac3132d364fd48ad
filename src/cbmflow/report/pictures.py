"""Photos and the maps drawn over them, as data URIs. They are made from pixels alone, so they carry no metadata."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from scipy.ndimage import distance_transform_edt
from skimage.segmentation import mark_boundaries

from cbmflow.explain.occlusion import lattice
from cbmflow.report.thumbnails import data_uri

_LABELLED_REGIONS = 4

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
    figure = _figure()
    figure.axes[0].imshow(view)
    weights = np.array([region["weight"] for region in case["lime"]["regions"]])
    names = {index: chr(ord("A") + rank) for rank, index in enumerate(case["lime"]["top"])}

    def concept_map(found: Mapping[str, Any]) -> str:
        """LIME's where that fits, and else occlusion's, which needs no fit."""
        regions, values = (segments, found["weights"]) if found["fits"] else (cells, found["drops"])
        return _heat_map(view, regions, np.array(values))

    return {
        "photo": _uri(figure),
        "lime": _heat_map(view, segments, weights, names),
        "occlusion": _heat_map(view, cells, drops.ravel()),
        "concepts": [concept_map(found) for found in case["concept_maps"]],
    }


def _figure() -> Figure:
    figure = Figure(figsize=(2.4, 2.76), dpi=125)
    figure.add_axes((0, 0.13, 1, 0.87)).set_axis_off()
    return figure


def _heat_map(
    view: np.ndarray | None, regions: np.ndarray, values: np.ndarray, names: Mapping[int, str] | None = None
) -> str:
    figure = _figure()
    axes = figure.axes[0]
    grey = np.full(regions.shape, 0.9) if view is None else view.mean(axis=2) / 255
    axes.imshow(mark_boundaries(grey, regions, color=(1, 1, 1), mode="inner", background_label=-1))
    limit = float(abs(values).max()) or 1.0
    layer = axes.imshow(values[regions], cmap="RdBu", vmin=-limit, vmax=limit, alpha=0.62)
    scale = figure.colorbar(layer, cax=figure.add_axes((0.06, 0.08, 0.88, 0.035)), orientation="horizontal")
    scale.ax.tick_params(labelsize=8, length=2)
    scale.ax.locator_params(nbins=4)
    outline = [withStroke(linewidth=3, foreground="white")]
    for index, name in (names or dict.fromkeys(np.argsort(-abs(values))[:_LABELLED_REGIONS].tolist(), "")).items():
        depth = distance_transform_edt(np.pad(regions == index, 1))[1:-1, 1:-1]
        row, column = divmod(int(depth.argmax()), depth.shape[1])
        text = f"{name}\n{values[index]:+.1f}".strip()
        axes.text(column, row, text, ha="center", va="center", size=9, linespacing=0.9, path_effects=outline)
    return _uri(figure)


def _uri(figure: Figure) -> str:
    out = io.BytesIO()
    figure.savefig(out, format="jpeg", pil_kwargs={"quality": 80})
    return data_uri("jpeg", out.getvalue())
