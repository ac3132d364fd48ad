"""The rows that a search needs. Choosing weights or a penalty takes thousands of passes, and fitting them a few."""

import numpy as np

from cbmflow.matrices import Matrix, Subset

_LEAST_ROWS = 20_000
_ROWS_A_CLASS = 500
_WORTH_A_SECOND_FIT = 0.8


def sample_to_search(features: Matrix, labels: np.ndarray) -> tuple[Matrix, np.ndarray]:
    """Some rows of each class, in their order. A class keeps its share, but a small one loses no rows."""
    sizes = np.bincount(numbers := np.unique(labels, return_inverse=True)[1])
    share = max(_LEAST_ROWS, _ROWS_A_CLASS * len(sizes)) / len(labels)
    kept = np.minimum(sizes, np.maximum(np.ceil(share * sizes), _ROWS_A_CLASS).astype(int))
    if kept.sum() > _WORTH_A_SECOND_FIT * len(labels):
        return features, labels
    by_class = np.split(numbers.argsort(kind="stable"), sizes.cumsum()[:-1])
    rng = np.random.default_rng(0)  # every so many rows could fall in step with the order of the data
    some = np.sort(np.concatenate([rng.permutation(rows)[:count] for rows, count in zip(by_class, kept, strict=True)]))
    return Subset(features, some), labels[some]
