"""How many planted pairs the search for near duplicates finds, at about the least cosine that counts.

Random rows have no clusters to guide the search, so they are the hard case.

python benchmarks/near_duplicates.py DATA
"""

import numpy as np
from common import data, timed

from cbmflow.audit.similar import SimilarRows
from cbmflow.matrices import UnitRows

PAIRS, NEIGHBOURS, CHANGE = 4000, 8, 0.28
RANDOM_ROWS, RANDOM_WIDTH = (100_000, 1_000_000), 100


def measure(name: str, features: np.ndarray) -> None:
    """The last rows become copies of others, each moved towards what it was."""
    rows, count = UnitRows(features - features.mean(axis=0))[:], len(features) - PAIRS
    originals = np.arange(PAIRS) * (count // PAIRS)  # the first rows of a graph are the easiest to find
    rows[count:] = rows[originals] + CHANGE * rows[count:]
    (search := SimilarRows(rows)).add(np.arange(count))
    seconds, (nearest, cosines) = timed(search.nearest, np.arange(count, len(rows)), NEIGHBOURS)
    found = (nearest[:, 0] == originals).mean()
    print(f"{name}: {found:.1%} of pairs at a cosine of {np.median(cosines[:, 0]):.3f}, in {seconds:.0f} s", flush=True)


def main() -> None:
    codes, rest = (np.load(data(f"cifar100-embeddings/{name}.npz")) for name in ("train", "rest"))
    measure("CIFAR-100", codes["codes"] * rest["scale"])
    for count in RANDOM_ROWS:
        measure(f"{count} random rows", np.random.default_rng(0).standard_normal((count, RANDOM_WIDTH), np.float32))


if __name__ == "__main__":
    main()
