"""The pictures of a case, as data URIs. They are drawn from pixels alone, so they carry no metadata of the photo."""

import base64
import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from scipy.ndimage import distance_transform_edt
from skimage.segmentation import mark_boundaries

from cbmflow.audit.cases import Case

_LABELLED_REGIONS = 4


def case_pictures(case: Case, photos: bool) -> dict[str, str]:
    """Without `photos` there is only the occlusion grid, since superpixels trace the photo's outlines."""
    occlusion = _heat_map(case.view if photos else None, case.occlusion.cells, case.occlusion.drops.ravel())
    if not photos:
        return {"occlusion": occlusion}
    figure = _figure()
    figure.axes[0].imshow(case.view)
    lime = _heat_map(case.view, case.lime.segments, case.lime.weights)
    return {"photo": _uri(figure), "lime": lime, "occlusion": occlusion}


def _figure() -> Figure:
    figure = Figure(figsize=(3, 3.45), dpi=120)
    figure.add_axes((0, 0.13, 1, 0.87)).set_axis_off()
    return figure


def _heat_map(view: np.ndarray | None, regions: np.ndarray, values: np.ndarray) -> str:
    figure = _figure()
    axes = figure.axes[0]
    grey = np.full(regions.shape, 0.9) if view is None else view.mean(axis=2) / 255
    axes.imshow(mark_boundaries(grey, regions, color=(1, 1, 1), mode="inner", background_label=-1))
    limit = float(abs(values).max()) or 1.0
    layer = axes.imshow(values[regions], cmap="RdBu", vmin=-limit, vmax=limit, alpha=0.62)
    scale = figure.colorbar(layer, cax=figure.add_axes((0.06, 0.07, 0.88, 0.035)), orientation="horizontal")
    scale.ax.tick_params(labelsize=8, length=2)
    scale.ax.locator_params(nbins=5)
    outline = [withStroke(linewidth=3, foreground="white")]
    for index in np.argsort(-abs(values))[:_LABELLED_REGIONS]:
        depth = distance_transform_edt(np.pad(regions == index, 1))[1:-1, 1:-1]
        row, column = divmod(int(depth.argmax()), depth.shape[1])
        axes.text(column, row, f"{values[index]:+.1f}", ha="center", va="center", size=9, path_effects=outline)
    return _uri(figure)


def _uri(figure: Figure) -> str:
    out = io.BytesIO()
    figure.savefig(out, format="jpeg", pil_kwargs={"quality": 85})
    return "data:image/jpeg;base64," + base64.b64encode(out.getvalue()).decode()
