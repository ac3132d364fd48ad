"""Both errors of the search for copies: frames from a fixed camera taken for copies, and true copies missed.

    python benchmarks/copies.py DATA [SEED]

Each count is given for the 12x12 signatures alone, and then for the whole search. The thresholds were chosen with
seed 0, on the cameras in `TUNED_ON` and the changes in `CHANGES`.
"""

import io
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from cameras import TUNED_ON, UNSEEN, saved
from common import data, flower_photos
from PIL import Image, ImageEnhance
from scipy.cluster.hierarchy import DisjointSet

from cbmflow.data.copies import copies_among
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.likeness import THUMBNAIL_FROM, Signatures, signature

FRAMES, COPIED_FRAMES, PHOTOS, COPIED_PHOTOS = 150, 24, 1500, 600
Change = Callable[[Image.Image], bytes]


def scaled(image: Image.Image, scale: float, how: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
    return image.resize([round(side * scale) for side in image.size], how)


CHANGES: dict[str, Change] = {
    "half the size": lambda image: saved(scaled(image, 0.5), quality=85),
    "enlarged": lambda image: saved(scaled(image, 1.4), quality=90),
    "JPEG 50": lambda image: saved(image, quality=50),
    "PNG": lambda image: saved(image, "PNG", compress_level=1),
    "2% brighter": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.02), quality=90),
    "nearest neighbour": lambda image: saved(scaled(image, 0.7, Image.Resampling.NEAREST), quality=90),
}
UNSEEN_CHANGES: dict[str, Change] = {
    "WebP 60": lambda image: saved(image, "WEBP", quality=60, method=0),
    "squeezed to 128 x 128": lambda image: saved(image.resize((128, 128), Image.Resampling.LANCZOS), quality=75),
    "a quarter of the size": lambda image: saved(scaled(image, 0.25, Image.Resampling.BILINEAR), "PNG"),
    "GIF": lambda image: saved(image.quantize(method=Image.Quantize.FASTOCTREE), "GIF"),
    "JPEG 20": lambda image: saved(image, quality=20),
    "sharpened": lambda image: saved(ImageEnhance.Sharpness(image).enhance(2), quality=90),
}


def groups_of(images: Sequence[bytes]) -> tuple[DisjointSet, DisjointSet]:
    """The images' numbers, grouped by signatures alone and by the whole search."""
    signatures = [signature(decode(image, THUMBNAIL_FROM)) for image in images]
    coarse, numbers = Signatures(signatures), np.arange(len(images))
    alone, whole = DisjointSet(numbers.tolist()), DisjointSet(numbers.tolist())
    for n in range(len(images)):
        for other in np.flatnonzero(coarse.alike(n, numbers[:n])).tolist():
            alone.merge(n, other)
    with tempfile.TemporaryDirectory() as folder:
        for n, image in enumerate(images):
            Path(folder, str(n)).write_bytes(image)
        named = {str(n): small for n, small in enumerate(signatures)}
        for first, *others in copies_among(named, Details(None, Path(folder).joinpath)):
            for other in others:
                whole.merge(int(first), int(other))
    return alone, whole


def measure(name: str, originals: list[bytes], copied: int, changes: dict[str, Change], by_change: bool) -> None:
    kinds = [list(changes)[n % len(changes)] for n in range(copied)]
    copies = [changes[kind](Image.open(io.BytesIO(originals[n])).convert("RGB")) for n, kind in enumerate(kinds)]
    joined, found = [], []
    for groups in groups_of(originals + copies):
        sizes = Counter(groups[n] for n in range(len(originals)))
        joined.append(sum(size for size in sizes.values() if size > 1))
        found.append(Counter(kind for n, kind in enumerate(kinds) if groups.connected(n, len(originals) + n)))
    print(
        f"{name:16} of {len(originals)}, joined to another: {joined[0]:3} -> {joined[1]:3}; "
        f"of {copied} copies, found: {found[0].total():3} -> {found[1].total():3}"
    )
    for kind in changes:
        if by_change or found[0][kind] != found[1][kind]:
            print(f"    {kind:22} of {kinds.count(kind)}: {found[0][kind]:3} -> {found[1][kind]:3}")


def main() -> None:
    rng = np.random.default_rng(int(sys.argv[2]) if len(sys.argv) > 2 else 1)
    flowers = [photo for photos in flower_photos().values() for photo in photos]
    table = pq.read_table(sorted(data("cifar100").rglob("train*.parquet"))[0])
    cifar = [cell["bytes"] for cell in table["image"].to_pylist()]
    for name, photos in (("flowers", flowers), ("CIFAR-100", cifar)):
        chosen = [photos[n] for n in rng.permutation(len(photos))[:PHOTOS]]
        measure(name, chosen, COPIED_PHOTOS, CHANGES | UNSEEN_CHANGES, by_change=True)
    for camera in TUNED_ON + UNSEEN:
        scene = [decode(flowers[n]) for n in rng.permutation(len(flowers))[:8]]
        frames = [camera(scene, n, rng) for n in range(FRAMES)]
        order = rng.permutation(FRAMES)
        measure(camera.__name__, [frames[n] for n in order], COPIED_FRAMES, CHANGES | UNSEEN_CHANGES, by_change=False)


if __name__ == "__main__":
    main()
