"""The regions of a case's LIME map."""

import numpy as np

from cbmflow.audit import regions
from cbmflow.data.sample import SIGNS, draw_scene

SCENE = draw_scene(SIGNS["stop sign"], np.random.default_rng(0))


def test_a_map_is_as_fine_as_its_checks_allow():
    view, rng = np.asarray(SCENE.resize((96, 96))), np.random.default_rng(0)
    fine, _, coarse = regions.divisions(view)

    def shown(views, segments):
        return np.column_stack([(views == view)[:, segments == n].all(axis=(1, 2)) for n in range(segments.max() + 1)])

    def noisy_within_regions(views):
        """A sum over the coarse regions, drowned by noise wherever one of those is partly hidden."""
        is_split = (shown(views, fine)[:, fine] != shown(views, coarse)[:, coarse]).any(axis=(1, 2))
        return shown(views, coarse) @ [4, 2, 1, 0] + 50 * is_split * rng.normal(size=len(views))

    for score, count in ((lambda views: shown(views, fine) @ np.arange(12.0) ** 2, 12), (noisy_within_regions, 4)):
        found = regions.map_that_holds(score, view, 256, 0).lime
        assert (len(found.weights), found.doubts) == (count, [])
    assert regions.map_that_holds(lambda views: shown(views, coarse).sum(axis=1) % 2, view, 256, 0).lime.doubts
