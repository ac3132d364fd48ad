"""The weighted linear fit behind LIME and KernelSHAP, and how uncertain it is."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Surrogate:
    weights: np.ndarray
    """(features, outputs)"""
    intercept: float
    r2: float
    left_out_r2: np.ndarray
    """(outputs,) with each sample predicted by a fit to the others."""
    noise: np.ndarray
    """(draws, features). Column j's length is the half-width of the 95% interval of the first output's weight j."""
    determined: bool
    """False if there are too few effective samples to tell the noise from the fit."""

    def margins(self, basis: np.ndarray | None = None) -> np.ndarray:
        """Half-widths of the 95% intervals of the first output's weights, or of ``basis @ weights``."""
        lengths = np.linalg.norm(self.noise if basis is None else self.noise @ basis.T, axis=0)
        return lengths if self.determined else np.full_like(lengths, np.inf)


def effective(kernel: np.ndarray) -> float:
    return float(kernel.sum() ** 2 / (kernel @ kernel))


def _normal_equations(
    x: np.ndarray, y: np.ndarray, kernel: np.ndarray, ridge: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    share = kernel / kernel.sum()
    root, y = np.sqrt(share)[:, None], y - y[0]  # so that a constant leaves no rounding error to fit
    x, y = (x - share @ x) * root, (y - share @ y) * root
    # This penalty holds back a fit that rests on one or two samples, and leaves one on hundreds unbiased.
    penalty = effective(kernel) ** -2 if ridge else 1e-14
    return x, y, x.T @ x + penalty * np.eye(x.shape[1])


def slopes(x: np.ndarray, y: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """The first output's weights alone."""
    x, y, gram = _normal_equations(x, y[:, :1], kernel, ridge=True)
    return np.linalg.solve(gram, x.T @ y[:, 0])


def fit(x: np.ndarray, y: np.ndarray, kernel: np.ndarray, together: int = 1, ridge: bool = True) -> Surrogate:
    """Regress `y` (n, outputs) on `x` (n, features). Each `together` consecutive rows were drawn as one.

    The intervals come from the sandwich estimator over those draws, with Bell and McCaffrey's correction for leverage.
    """
    share = kernel / kernel.sum()
    means = share @ x, share @ y[:, 0]
    x, y, gram = _normal_equations(x, y, kernel, ridge)
    pull = np.linalg.solve(gram, x.T).T
    weights = pull.T @ y
    residuals, total = y - x @ weights, np.maximum((y**2).sum(axis=0), 1e-300)

    def drawn(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows) // together, together, -1)

    root = drawn(np.sqrt(share))
    free, axes = np.linalg.eigh(np.eye(together) - drawn(x) @ drawn(pull).swapaxes(1, 2) - root @ root.swapaxes(1, 2))
    free, along = free.clip(min=1e-9)[..., None], axes.swapaxes(1, 2) @ drawn(residuals)
    noise = ((axes @ (along[..., :1] / np.sqrt(free))) * drawn(pull)).sum(axis=1)
    spare = effective(kernel) / together - x.shape[1]
    varies = np.count_nonzero(y, axis=0) > 0
    return Surrogate(
        weights=weights,
        intercept=float(means[1] - means[0] @ weights[:, 0]),
        r2=float(varies[0] * (1 - (residuals[:, 0] ** 2).sum() / total[0])),
        left_out_r2=varies * (spare >= 1) * (1 - ((along / free) ** 2).sum(axis=(0, 1)) / total).clip(min=0),
        noise=noise * stdtrit(max(spare, 1), 0.975),
        determined=spare >= 1,
    )
