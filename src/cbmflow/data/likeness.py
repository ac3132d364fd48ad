"""Recognise an image after it was saved again: recompressed, converted or resized."""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

_SIDE = 12
_BLOCK = 4
# To luma and chroma. Chroma counts for little, because JPEG and WebP keep little of it.
_CHANNELS = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], dtype=np.float32)
_CHANNELS[1:] *= 0.2


def signature(image: Image.Image) -> bytes:
    return image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes()


def look_alikes(signatures: list[bytes], queries: list[int]) -> Iterator[tuple[int, int, float]]:
    """Yield (query, other, distance) for every other signature that shows the same picture as a query."""
    if not queries:
        return
    pixels = np.frombuffer(b"".join(signatures), dtype=np.uint8).reshape(-1, _SIDE, _SIDE, 3) @ _CHANNELS.T
    # A distance is a root-mean-square difference in levels of 255. Recompression moves a signature by a few per cent
    # of its contrast, or by the rounding error if that is more; a flat image has no picture to recognise.
    contrast = np.sqrt(pixels.var(axis=(1, 2)).sum(axis=1))
    tolerance = np.maximum(0.07 * contrast, np.minimum(contrast / 2, 0.75))
    # Block means are never farther apart than the signatures, so a search among them misses nothing.
    blocks = _SIDE // _BLOCK
    coarse = pixels[..., 0].reshape(-1, blocks, _BLOCK, blocks, _BLOCK).mean(axis=(2, 4)).reshape(len(pixels), -1)
    tree = KDTree(coarse)
    for query in queries:
        near = np.array(tree.query_ball_point(coarse[query], tolerance[query] * blocks))
        differences = pixels[near] - pixels[query]
        distances = np.sqrt((differences**2).sum(axis=3).mean(axis=(1, 2)))
        limits = np.minimum(tolerance[near], tolerance[query])
        # Saving again spreads its error over the picture. A difference in one place is another picture.
        same = (near != query) & (distances <= limits) & (abs(differences[..., 0]).max(axis=(1, 2)) <= 4 * limits)
        for other, distance in zip(near[same].tolist(), distances[same].tolist(), strict=True):
            yield query, other, distance
