"""Which images a person is asked about. No concept's score has a say, or the answers could not measure it."""

from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from cbmflow.data.dataset import Item
from cbmflow.files import digest

GRID = 12
_RARE = 0.1
"""If a concept's classes have less than this share of the images, a random grid would hardly ever show it."""


class Grids:
    def __init__(self, training: Sequence[Item]) -> None:
        distinct = list({item.group: item for item in training}.values())
        self._hashes = [item.sha256 for item in distinct]
        self._labels, self._classes = np.unique([item.label for item in distinct], return_inverse=True)

    def next(self, concept: str, its_classes: Collection[str], asked: Collection[str]) -> dict[str, float]:
        """Random images, each with how many it stands for. Half are of `its_classes`, if those are rare."""
        order = np.random.default_rng(int(digest(concept)[:16], 16)).permutation(len(self._hashes))
        is_its = np.isin(self._labels, list(its_classes))[self._classes[order]]
        share = float(is_its.mean())
        parts = [(order[is_its], 2 * share), (order[~is_its], 2 - 2 * share)] if 0 < share < _RARE else [(order, 1.0)]
        chosen: dict[str, float] = {}
        for left, (rows, weight) in zip(range(len(parts), 0, -1), parts, strict=True):
            fresh = (self._hashes[row] for row in rows if self._hashes[row] not in asked)
            chosen |= dict.fromkeys(islice(fresh, (GRID - len(chosen)) // left), round(weight, 6))
        return dict(sorted(chosen.items()))  # so that a picture's place tells nothing of its class
