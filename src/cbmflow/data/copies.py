"""Tell the copies of a picture from pictures that only look alike, as the frames of a fixed camera do.

Two images are one picture if their signatures are alike, no spot of their details differs, and one has what sets the
other apart from the images around it. The last test parts frames that differ by little more than the sensor's noise.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from zlib import crc32

import numpy as np
import scipy

from cbmflow.data.details import SIDE, Detail, Details, could_be_copies
from cbmflow.data.likeness import Signatures
from cbmflow.data.neighbours import nearest_rows
from cbmflow.matrices import spans

_MOST_COPIES = 24
_MOST_OF_ONE_MAKE = 5
_SKETCH = 256
_LEAST_KEPT = 0.5
_ONE_VIEW = 0.6


def copies_among(signatures: Mapping[str, bytes], details: Details) -> list[list[str]]:
    """The content hashes of each picture that is there more than once. The order of `signatures` does not count."""
    if len(signatures) < 2:
        return []
    hashes = sorted(signatures)
    coarse = Signatures([signatures[sha256] for sha256 in hashes])
    rows, nearest = coarse.resembling()
    close = dict(zip(rows.tolist(), details.of({hashes[row]: signatures[hashes[row]] for row in rows}), strict=True))

    # Files with the same pixels count once, or they would pass for a crowd.
    first: dict[tuple[bytes, int, int], int] = {}
    stand_in = {
        row: first.setdefault((signatures[hashes[row]], detail.make, crc32(detail.relief.tobytes())), row)
        for row, detail in close.items()
    }
    pictures = scipy.cluster.hierarchy.DisjointSet(close)
    if len(first) > 1:
        search = _Search(coarse, {row: close[row] for row in first.values()})
        search.join(pictures, {row: stand_in.get(nearest[row], row) for row in first.values()})
    for row, other in stand_in.items():
        pictures.merge(row, other)
    return sorted(sorted(hashes[row] for row in picture) for picture in pictures.subsets() if len(picture) > 1)


class _Search:
    """Among the rows of `coarse` that have details. An image's place is its number among those."""

    def __init__(self, coarse: Signatures, close: Mapping[int, Detail]) -> None:
        self._coarse, self._rows, self._details = coarse, np.array(list(close)), list(close.values())
        self._place_of = {row: place for place, row in enumerate(close)}
        # A sketch is a short vector that keeps the distances between reliefs.
        directions = np.random.default_rng(0).standard_normal((SIDE * SIDE, _SKETCH), dtype=np.float32)
        blocks = (range(len(close))[some] for some in spans(len(close), 512))
        self._sketches = np.concatenate([self._reliefs(places) @ directions for places in blocks])
        self._neighbours = nearest_rows(self._sketches.astype(np.float64), _MOST_COPIES)[0]
        self._rivals = _rivals(self._neighbours, np.array([detail.make for detail in self._details]))
        to_rival = np.linalg.norm(self._sketches - self._sketches[self._rivals], axis=1)
        self._crowded = (self._rivals >= 0) & (to_rival <= _ONE_VIEW * np.linalg.norm(self._sketches, axis=1))

    def _reliefs(self, places: Sequence[int]) -> np.ndarray:
        reliefs = np.array([self._details[place].relief.ravel() for place in places], dtype=np.float32)
        return reliefs / self._coarse.contrast[self._rows[list(places)], None]

    def _matches(self, place: int, hint: int) -> Iterator[tuple[float, int]]:
        """Each image that the one at `place` may be a copy of, after its distance."""
        sketches, rivals = self._sketches, self._rivals
        others = np.setdiff1d(np.append(self._neighbours[place], hint), place)
        # Sketches are inexact, so they only rule out the hopeless.
        hopeful = _keeps(sketches[place], sketches[others], sketches[rivals[others]], _LEAST_KEPT / 2)
        others = others[hopeful | (rivals[others] < 0)]
        for other in others[self._coarse.alike(self._rows[place], self._rows[others])].tolist():
            crowded = self._crowded[place] or self._crowded[other]
            if could_be_copies(self._details[place], self._details[other], crowded):
                copy, source, rival = self._reliefs([place, other, rivals[other]])
                if rivals[other] < 0 or _keeps(copy, source, rival, _LEAST_KEPT):
                    yield float(np.linalg.norm(copy - source)), other

    def join(self, pictures: "scipy.cluster.hierarchy.DisjointSet", hints: Mapping[int, int]) -> None:
        """Merge the rows of each picture. `hints` has a row to try for each, as a tiny copy has little relief."""
        matches = {
            (min(row, other), max(row, other)): distance
            for row, place in self._place_of.items()
            for distance, found in self._matches(place, self._place_of[hints[row]])
            for other in [int(self._rows[found])]
        }

        def are_two_frames(*rows: int) -> bool:
            one, other = (self._place_of[row] for row in rows)
            one_size = self._details[one].side == self._details[other].side
            return one_size and self._crowded[one] and self._crowded[other] and tuple(sorted(rows)) not in matches

        # A poor copy may match several frames. It goes with the nearest, and must not join them.
        for row, other in sorted(matches, key=lambda pair: (matches[pair], pair)):
            if pictures.connected(row, other):
                continue
            if not any(are_two_frames(*pair) for pair in product(pictures.subset(row), pictures.subset(other))):
                pictures.merge(row, other)


def _rivals(neighbours: np.ndarray, makes: np.ndarray) -> np.ndarray:
    """For each image, the nearest that comes after too many others to be a copy of it, or -1."""
    too_many = (makes[neighbours] == makes[:, None]).cumsum(axis=1) >= _MOST_OF_ONE_MAKE
    too_many[:, _MOST_COPIES - 1 :] = True
    return np.where(too_many.any(axis=1), neighbours[np.arange(len(makes)), too_many.argmax(axis=1)], -1)


def _keeps(copy: np.ndarray, source: np.ndarray, rival: np.ndarray, share: float) -> np.ndarray:
    """Whether `copy` lies at least `share` of the way to `source`, from the midpoint of that and `rival`."""
    half = (source - rival) / 2
    return ((copy - rival - half) * half).sum(axis=-1) >= share * (half**2).sum(axis=-1)
