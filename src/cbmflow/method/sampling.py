"""The rows that a search needs. Choosing weights or a penalty takes thousands of passes, and fitting them a few."""

import numpy as np

from cbmflow.matrices import Matrix, Subset

_LEAST_ROWS = 20_000
_ROWS_A_CLASS = 500
_WORTH_A_SECOND_FIT = 0.8


class Sample:
    """Of training rows with these labels. A small class loses none, so `weights` give each class its share back."""

    def __init__(self, labels: np.ndarray) -> None:
        self.classes, sizes = np.unique(labels, return_counts=True)
        share = max(_LEAST_ROWS, _ROWS_A_CLASS * len(sizes)) / len(labels)
        kept = np.minimum(sizes, np.maximum(np.ceil(share * sizes), _ROWS_A_CLASS))
        if kept.sum() > _WORTH_A_SECOND_FIT * len(labels):
            kept = sizes
        self.weights, self._rows = sizes / kept, kept.sum()
        self.share = float(self._rows / len(labels))

    def of(self, features: Matrix, labels: np.ndarray) -> tuple[Matrix, np.ndarray]:
        """Of the training rows, or of validation rows. Some of those may be repeated, so that the same weights fit."""
        if self.share == 1:
            return features, labels
        by_class = [np.flatnonzero(labels == label) for label in self.classes]
        counts = np.array([len(rows) for rows in by_class]) / self.weights
        counts = np.round(counts * min(self.weights.max(), self._rows / counts.sum())).clip(min=1).astype(int)
        rng = np.random.default_rng(0)  # every so many rows could fall in step with the order of the data
        drawn = [np.resize(rng.permutation(rows), n) for rows, n in zip(by_class, counts, strict=True) if len(rows)]
        some = np.sort(np.concatenate(drawn))
        return Subset(features, some), labels[some]
