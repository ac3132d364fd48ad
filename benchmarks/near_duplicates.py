"""How many planted pairs the search for near duplicates finds, at about the least cosine that counts.

Random rows have no clusters to guide the search, so they are the hard case. Frames from one fixed camera are that for
the search for copies, which is timed too.

python benchmarks/near_duplicates.py DATA
"""

import tempfile
from pathlib import Path

import numpy as np
from cameras import small_objects
from common import data, flower_photos, timed

from cbmflow.audit.similar import SimilarRows
from cbmflow.data.copies import copies_among
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.likeness import THUMBNAIL_FROM, signature
from cbmflow.matrices import UnitRows

PAIRS, NEIGHBOURS, CHANGE = 4000, 8, 0.28
RANDOM_ROWS, RANDOM_WIDTH = (100_000, 1_000_000), 100
FRAMES = 2000, 20_000


def measure(name: str, features: np.ndarray) -> None:
    """The last rows become copies of others, each moved towards what it was."""
    rows, count = UnitRows(features - features.mean(axis=0))[:], len(features) - PAIRS
    originals = np.arange(PAIRS) * (count // PAIRS)  # the first rows of a graph are the easiest to find
    rows[count:] = rows[originals] + CHANGE * rows[count:]
    (search := SimilarRows(rows)).add(np.arange(count))
    seconds, (nearest, cosines) = timed(search.nearest, np.arange(count, len(rows)), NEIGHBOURS)
    found = (nearest[:, 0] == originals).mean()
    print(f"{name}: {found:.1%} of pairs at a cosine of {np.median(cosines[:, 0]):.3f}, in {seconds:.0f} s", flush=True)


def time_frames(count: int) -> None:
    scene, rng = [decode(photos[0]) for photos in flower_photos().values()], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        signatures = {}
        for n in range(count):
            Path(folder, str(n)).write_bytes(frame := small_objects(scene, n, rng))
            signatures[str(n)] = signature(decode(frame, THUMBNAIL_FROM))
        seconds, joined = timed(copies_among, signatures, Details(None, Path(folder).joinpath))
    print(f"{count} frames from one camera: {seconds:.1f} s, {sum(map(len, joined))} taken for copies", flush=True)


def main() -> None:
    for count in FRAMES:
        time_frames(count)
    codes, rest = (np.load(data(f"cifar100-embeddings/{name}.npz")) for name in ("train", "rest"))
    measure("CIFAR-100", codes["codes"] * rest["scale"])
    for count in RANDOM_ROWS:
        measure(f"{count} random rows", np.random.default_rng(0).standard_normal((count, RANDOM_WIDTH), np.float32))


if __name__ == "__main__":
    main()
