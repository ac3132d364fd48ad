"""Recurring looks in the backbone's features, which need no name. No label plays a part.

A pattern is a set of pictures. Its activation says how like them an image is.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbmflow.matrices import UnitRows
from cbmflow.method.axes import Axes

MOST_IMAGES = 20_000
_AXES = 128
_IMAGES_A_PATTERN = 8
_SCALES = 4
"""Each has half as many clusters as the last. A broad look tells classes apart with fewer weights."""
_LEAST_BROAD = 8
"""Fewer clusters than this would mix looks."""
_MOST_PATTERNS = 384
_FEW_PATTERNS = 16
"""Up to so many, they may be smaller."""
_LEAST_PICTURES = 3
_MOST_PICTURES = 32
_SAME = 0.8
_TWIN = 0.95
"""Correlations of activations: with a known pattern, and between clusters of two scales."""


@dataclass(frozen=True)
class Pattern:
    number: int
    backbone: str
    """The fingerprint of the one that it was found in."""
    pictures: list[str]
    """Content hashes."""

    @property
    def name(self) -> str:
        return f"pattern {self.number}"


def is_pattern(name: str) -> bool:
    return bool(re.fullmatch(r"pattern \d+", name, re.IGNORECASE))


class Pictures:
    """Training images, on the main axes of their features.

    The axes are half whitened: fine detail counts for more than in the features, but noise not as much as shape.
    """

    def __init__(self, hashes: Sequence[str], features: np.ndarray, backbone: str) -> None:
        self._hashes, self._backbone = hashes, backbone
        self._row = {sha256: row for row, sha256 in enumerate(hashes)}
        axes = Axes.of(features[:MOST_IMAGES], _AXES, whitening=0.5)
        self._basis, self._deviations = axes.basis, axes.deviations
        self._places = UnitRows(axes.places(features))[:]

    def find(self, seed: int) -> list[list[str]]:
        """The pictures of each cluster, most typical first. The broadest clusters come first."""
        distinct = len(np.unique(self._places, axis=0))
        finest = min(
            _MOST_PATTERNS, max(distinct // _IMAGES_A_PATTERN, min(distinct // (_LEAST_PICTURES + 1), _FEW_PATTERNS))
        )
        found: list[list[str]] = []
        broader = [count for scale in range(_SCALES - 1, 0, -1) if (count := finest // 2**scale) >= _LEAST_BROAD]
        for count in [*broader, finest]:
            looks = self._looks(found)
            found += [pictures for pictures in self._clusters(count, seed) if self._likeness(looks, pictures) < _TWIN]
        return found

    def _clusters(self, count: int, seed: int) -> list[list[str]]:
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_limits

        if count < 2:
            return []
        with threadpool_limits(1):  # threads add up in any order, which could move an image to another cluster
            clusters = KMeans(count, n_init=1, max_iter=30, random_state=seed).fit(self._places)
        found = []
        for k, centre in enumerate(clusters.cluster_centers_):
            if len(rows := np.flatnonzero(clusters.labels_ == k)) >= _LEAST_PICTURES:
                typical_first = rows[np.argsort(-self._places[rows] @ centre, kind="stable")]
                found.append([self._hashes[row] for row in typical_first])
        return [pictures[:_MOST_PICTURES] for pictures in sorted(found, key=len, reverse=True)]

    def _looks(self, groups: Sequence[Sequence[str]]) -> np.ndarray:
        directions = np.reshape([self._direction(some) for some in groups], (len(groups), len(self._deviations)))
        return directions * self._deviations**2

    def _likeness(self, looks: np.ndarray, pictures: Sequence[str]) -> float:
        """The highest correlation of their activation with that of any of the `looks`."""
        return float((looks @ self._direction(pictures)).max(initial=-1))

    def _direction(self, pictures: Sequence[str]) -> np.ndarray:
        """Along the axes, and such that the activation has a standard deviation of 1."""
        mean = self._places[[self._row[sha256] for sha256 in pictures if sha256 in self._row]].mean(axis=0)
        return mean / max(float(np.linalg.norm(mean * self._deviations)), 1e-12)

    def _alive(self, known: Sequence[Pattern]) -> list[Pattern]:
        """A pattern rests once most of its pictures have left the training images."""
        ours = (pattern for pattern in known if pattern.backbone == self._backbone)
        return [one for one in ours if 2 * sum(sha256 in self._row for sha256 in one.pictures) >= len(one.pictures)]

    def extend(self, known: Sequence[Pattern], found: Sequence[list[str]]) -> list[Pattern]:
        """The `known` patterns, and those of the `found` clusters that are new in their pictures and in their look."""
        alive, extended = self._alive(known), list(known)
        taken = {sha256 for pattern in alive for sha256 in pattern.pictures}
        looks = self._looks([pattern.pictures for pattern in alive])
        for pictures in found:
            if 2 * len(taken.intersection(pictures)) >= len(pictures):
                continue
            if self._likeness(looks, pictures) < _SAME:
                extended.append(Pattern(len(extended) + 1, self._backbone, pictures))
        return extended

    def weights(self, known: Sequence[Pattern]) -> dict[str, np.ndarray]:
        """By name, each living pattern's row (d,) of a concept layer."""
        return {pattern.name: self._basis @ self._direction(pattern.pictures) for pattern in self._alive(known)}
