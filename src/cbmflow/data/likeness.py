"""A first, coarse look at which images may be one picture: recompressed, converted or resized."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from cbmflow.data.neighbours import nearest_rows
from cbmflow.matrices import spans

THUMBNAIL_FROM = 336
_SIDE = 12
# To luma and chroma. Chroma counts for little, because JPEG and WebP keep little of it.
_CHANNELS = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], dtype=np.float32)
_CHANNELS[1:] *= 0.2
_FLAT = 1.5
_PLAIN = 8


def signature(image: Image.Image) -> bytes:
    return image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes()


def thumbnail(signature: bytes) -> Image.Image:
    return Image.frombytes("RGB", (_SIDE, _SIDE), signature)


class Signatures:
    """Those of two or more images. A distance is a root-mean-square difference in levels of 255."""

    def __init__(self, signatures: Sequence[bytes]) -> None:
        self._signatures = signatures
        contrast = np.concatenate([np.sqrt(pixels.var(axis=2).sum(axis=1)) for _, pixels in self._blocks()])
        # Recompression moves a signature by a few per cent of its contrast, or by the rounding error if that is
        # more; a flat image has no picture to recognise.
        self._tolerance = np.maximum(0.07 * contrast, np.minimum(contrast / 2, 0.75))
        self.contrast = np.maximum(contrast, _FLAT)

    def _pixels(self, rows: Iterable[int]) -> np.ndarray:
        """(rows, 3, pixels). These take four times the memory, so they are made when they are needed."""
        levels = np.frombuffer(b"".join(self._signatures[row] for row in rows), dtype=np.uint8)
        pixels = (levels.reshape(-1, 3) @ _CHANNELS.T).reshape(-1, _SIDE**2, 3)
        return np.ascontiguousarray(pixels.transpose(0, 2, 1))

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((some, self._pixels(range(some.start, some.stop))) for some in spans(len(self._signatures)))

    def resembling(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are near another, or would be in the same light; and each row's nearest."""
        shapes = np.empty((len(self._signatures), _SIDE**2), dtype=np.float32)
        for some, pixels in self._blocks():
            shapes[some] = (pixels[:, 0] - pixels[:, 0].mean(axis=1, keepdims=True)) / self.contrast[some, None]
        others, distances = nearest_rows(shapes, 1)
        rows = np.flatnonzero(distances[:, 0] / _SIDE <= 1.25 * self._tolerance / self.contrast)
        return np.union1d(rows, others[rows, 0]), others[:, 0]

    def backdrops(self, row: int, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether half of each of `others` is as in `row` but for the light, and whether that part has a pattern."""
        own, theirs = self._pixels([row])[0, 0], self._pixels(others)[:, 0]
        gains = np.median((own + 1) / (theirs + 1), axis=1, keepdims=True)
        same = abs(own + 1 - gains * (theirs + 1)) <= max(2, 0.15 * self.contrast[row])
        marked = abs(own - np.median(own)) > _PLAIN
        shared = same.mean(axis=1) >= 0.5
        return shared, shared & ((same & marked).sum(axis=1) > same.sum(axis=1) / 3)

    def alike(self, row: int, others: np.ndarray) -> np.ndarray:
        """Whether each of `others` differs from `row` by no more than saving again would explain."""
        differences = self._pixels(others) - self._pixels([row])
        distances = np.sqrt((differences**2).sum(axis=1).mean(axis=1))
        limits = np.minimum(self._tolerance[others], self._tolerance[row])
        # Saving again spreads its error over the picture. A difference in one place is another picture.
        return (distances <= limits) & (abs(differences[:, 0]).max(axis=1) <= 4 * limits)
