"""The main axes of a backbone's features."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Axes:
    centre: np.ndarray
    """(d,)"""
    basis: np.ndarray
    """(d, axes)"""
    deviations: np.ndarray
    """(axes,) of the images' places along them."""

    @classmethod
    def of(cls, features: np.ndarray, most: int, whitening: float) -> "Axes":
        """A `whitening` of 0 leaves each axis the spread that it has, and 1 gives all the same."""
        centre = features.mean(axis=0)
        centred = features - centre
        variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(centred))
        main = np.flatnonzero(variances > 1e-6 * variances[-1])[-most:]
        scales = variances[main] ** (-whitening / 2)
        deviations = scales * variances[main] ** 0.5
        return cls(centre, (axes[:, main] * scales).astype(np.float32), deviations.astype(np.float32))

    def places(self, features: np.ndarray) -> np.ndarray:
        return (features - self.centre) @ self.basis
