"""LIME's loop: draw samples, weight and fit them, and go on until the top features settle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from cbmflow.explain import surrogate

LEAST_R2 = 0.5
LEAST_OVERLAP = 0.85
WIDEST_MARGIN = 0.25
"""Of a top feature's interval, as a share of the largest weight."""
_WANTED_EFFECTIVE = 800
_LEAST_EFFECTIVE = 30


@dataclass(frozen=True)
class Samples:
    inputs: np.ndarray
    """(n, features)"""
    scores: np.ndarray
    """(n, outputs)"""
    squared_distances: np.ndarray
    stream: np.ndarray
    """(n,) which of two independent random streams drew each: 0 or 1."""

    def kernel(self, width: float) -> np.ndarray:
        """``exp(-d**2 / width**2)``, scaled so that the nearest sample has weight 1."""
        return np.exp(-((self.squared_distances - self.squared_distances.min()) / width**2).clip(max=300))

    def __add__(self, more: "Samples") -> "Samples":
        return Samples(*map(np.concatenate, zip(vars(self).values(), vars(more).values(), strict=True)))


@dataclass(frozen=True)
class Explanation:
    indices: np.ndarray
    """The top features, strongest first."""
    tied: np.ndarray
    """Other features that the samples cannot tell from the last of those. Another seed may choose them."""
    weights: np.ndarray
    low: np.ndarray
    high: np.ndarray
    """With `low`, each weight's 95% interval: how far other samples could move it. Infinite if too few count."""
    intercept: float
    r2: float
    """Weighted, on the samples that were fitted."""
    left_out_r2: float
    """The same with each sample predicted by a fit to the others; at least 0."""
    samples: int
    effective_samples: float
    kernel_width: float
    seed: int
    seed_overlap: float | None
    """How far two independent halves of the samples agree on the top features, from 0 to 1. None without two."""
    width_overlap: float
    """How far fits at half and at twice the width agree on them with this one: the lesser."""
    settled: bool
    doubts: list[str]
    """Why not to rely on it, in words. Empty if every check passed."""
    drawn: Samples


def choose_width(samples: Samples) -> float:
    """The narrowest kernel that leaves 800 effective samples, or 95% of them where there are fewer."""
    wanted = min(_WANTED_EFFECTIVE, 0.95 * len(samples.inputs))
    typical = float(np.sqrt(samples.squared_distances.mean())) or 1.0

    def spare(width: float) -> float:
        return surrogate.effective(samples.kernel(width)) - wanted

    narrowest = typical / 100
    return typical if spare(narrowest) >= 0 else float(brentq(spare, narrowest, 100 * typical))


def strongest(weights: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-abs(weights), kind="stable")[:count]


def overlap(first: np.ndarray, second: np.ndarray, count: int) -> float:
    """What one's top features weigh in the other, signs included, as a share of the other's own top; both ways.

    Unlike a count of shared features, it forgives a swap between two that are all but tied. At most a third of
    the features count as the top, since any two fits agree on all of them.
    """
    count = min(count, -(-len(first) // 3))

    def kept(judge: np.ndarray, other: np.ndarray) -> float:
        chosen, most = strongest(other, count), abs(judge[strongest(judge, count)]).sum()
        return float(judge[chosen] @ np.sign(other[chosen]) / most) if most else 0.0

    return max(0.0, (kept(first, second) + kept(second, first)) / 2)


def explain(
    draw: Callable[[int, int], Samples],
    totals: Iterable[int],
    width: float | None,
    top: int,
    seed: int,
    *,
    select: bool,
    together: int,
) -> tuple[Explanation, surrogate.Surrogate]:
    """Fit ``draw(start, stop)`` up to each of `totals` in turn. With `select`, the `top` features are fitted alone."""
    if top < 1 or not (width is None or 0 < width < np.inf):
        raise ValueError(f"features is {top} and kernel_width is {width}. Each must be above 0.")
    sizes = iter(totals)
    samples = draw(0, next(sizes))
    width = width or choose_width(samples)
    while True:
        x, y, kernel = samples.inputs, samples.scores, samples.kernel(width)
        every = surrogate.slopes(x, y, kernel)
        chosen = strongest(every, top)
        fit = surrogate.fit(x[:, chosen] if select else x, y, kernel, together)
        weights, margins = fit.weights[:, 0], fit.margins()
        halves = [
            surrogate.slopes(x[own], y[own], kernel[own])
            for own in (samples.stream == 0, samples.stream == 1)
            if own.any()
        ]
        across_seeds = overlap(halves[0], halves[1], top) if len(halves) == 2 else None
        widest = (margins if select else margins[chosen]).max()
        settled = bool(widest <= WIDEST_MARGIN * abs(weights).max() and (across_seeds or 0) >= LEAST_OVERLAP)
        if settled or not (total := next(sizes, 0)):
            break
        samples += draw(len(x), total)

    across_widths = min(
        overlap(every, surrogate.slopes(x, y, samples.kernel(width * by)), top) for by in _others(samples, width)
    )
    counted, fitted = surrogate.effective(kernel), float(fit.left_out_r2[0])
    checks = {
        "the score never changed, so there is nothing to explain": np.ptp(y[:, 0]) == 0,
        f"only {counted:.1f} samples count at this kernel width": counted < _LEAST_EFFECTIVE,
        f"the top features had not settled after {len(x)} samples": not settled,
        "the top features change with the kernel's width": across_widths < LEAST_OVERLAP,
        f"a linear fit captures only {int(100 * fitted)}% of how the score varies": fitted < LEAST_R2,
    }
    doubts = [doubt for doubt, holds in checks.items() if holds]
    explanation = Explanation(
        indices=chosen,
        tied=np.setdiff1d(np.flatnonzero(abs(every) > abs(every[chosen[-1]]) - np.sqrt(2) * widest), chosen),
        weights=weights,
        low=weights - margins,
        high=weights + margins,
        intercept=fit.intercept,
        r2=fit.r2,
        left_out_r2=fitted,
        samples=len(x),
        effective_samples=counted,
        kernel_width=width,
        seed=seed,
        seed_overlap=across_seeds,
        width_overlap=across_widths,
        settled=settled,
        doubts=doubts if np.ptp(y[:, 0]) else doubts[:1],
        drawn=samples,
    )
    return explanation, fit


def _others(samples: Samples, width: float) -> list[float]:
    """The factors of the widths to compare with. A kernel that leaves next to no samples would test only luck."""
    counted = surrogate.effective(samples.kernel(width / 2))
    return [0.5, 2] if counted >= max(_LEAST_EFFECTIVE, 2 * samples.inputs.shape[1]) else [2]
