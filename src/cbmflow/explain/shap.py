"""KernelSHAP: LIME's fit with the Shapley kernel, no penalty, and features that are on or off."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import helmert
from scipy.special import comb

from cbmflow.explain import surrogate
from cbmflow.explain.masking import Regions, Score, with_opposites
from cbmflow.explain.tables import Columns


@dataclass(frozen=True)
class ShapResult:
    """``baseline + values.sum() == score``"""

    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    """With `low`, each value's 95% interval."""
    score: float
    baseline: float
    """The score with every feature hidden."""
    samples: int
    exact: bool
    """Whether the samples were enough to try every subset."""
    seed: int
    segments: np.ndarray | None = None


def shap_image(
    score: Score,
    image: Any,
    samples: int = 512,
    segments: np.ndarray | None = None,
    seed: int = 0,
    batch_size: int = 32,
    *,
    fill: Any = None,
) -> ShapResult:
    """Args: as for `lime_image`, but it does not stop early.
    Returns: each superpixel's Shapley value, with its interval.
    Example:
        >>> shap = cbmflow.explain.shap_image(lambda x: x[:, 0, 0], np.eye(2), segments=[[0, 1], [2, 3]], fill=0)
        >>> assert np.allclose(shap.values, [1, 0, 0, 0])
    """
    regions = Regions(score, image, segments, fill, batch_size)
    return replace(_shapley(regions, samples, seed), segments=regions.segments)


def shap_tabular(
    predict: Score, x: Any, background: Any, samples: int = 5000, seed: int = 0, *, average: bool = False
) -> ShapResult:
    """Args: `samples` is the most subsets of features to try. They are hidden as in `occlude_tabular`.
    Returns: each feature's Shapley value for the row `x`, with its interval.
    Example:
        >>> shap = cbmflow.explain.shap_tabular(lambda rows: rows.prod(axis=1), [2, 3], background=[[0, 0]])
        >>> assert np.allclose(shap.values, [3, 3])  # the two share their product
    """
    return _shapley(Columns(predict, x, background, average), samples, seed)


def _shapley(parts: Regions | Columns, samples: int, seed: int) -> ShapResult:
    count = parts.count
    exact = 2**count <= samples
    if not exact and samples < 4 * count:
        raise ValueError(f"{samples} samples are too few for {count} features. Give at least {4 * count}.")
    shown, kernel = _every_subset(count) if exact else _drawn_subsets(count, samples // 2 - 1, seed)
    baseline, whole, *scores = parts.scores(np.vstack([np.zeros(count, bool), np.ones(count, bool), shown]))[:, 0]
    # Equal shares have the right sum, and the fit only moves them in directions that keep it.
    values, margins = np.full(count, (whole - baseline) / count), np.zeros(count)
    if count > 1:
        basis = helmert(count).T
        fit = surrogate.fit(shown @ basis, (scores - shown @ values)[:, None], kernel, together=2, ridge=False)
        values += basis @ fit.weights[:, 0]
        margins = margins if exact else fit.margins(basis)
    return ShapResult(
        values, values - margins, values + margins, float(whole), float(baseline), len(shown) + 2, exact, seed
    )


def _every_subset(count: int) -> tuple[np.ndarray, np.ndarray]:
    shown = with_opposites(np.arange(1, 2 ** (count - 1))[:, None] >> np.arange(count) & 1 == 1)
    sizes = shown.sum(axis=1)
    return shown, 1 / (comb(count, sizes) * sizes * (count - sizes))


def _drawn_subsets(count: int, pairs: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Drawn in proportion to the kernel, so that they all weigh the same."""
    rng, sizes = np.random.default_rng(seed), np.arange(1, count)
    chances = 1 / (sizes * (count - sizes))
    drawn = rng.choice(sizes, pairs, p=chances / chances.sum())
    return with_opposites(rng.permuted(np.arange(count) < drawn[:, None], axis=1)), np.ones(2 * pairs)
