"""Test an explanation: hide or show regions in its order, and in random orders."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmflow.explain.masking import Regions, Score


@dataclass(frozen=True)
class DeletionResult:
    shares: np.ndarray
    """(steps + 1,) of the regions, from 0 to 1. Each curve is the score with that many hidden, or shown."""
    deletion: np.ndarray
    insertion: np.ndarray
    random_deletion: np.ndarray
    random_insertion: np.ndarray
    deletion_gain: float
    """The area by which `deletion` lies below the random curve. A faithful order makes it positive."""
    insertion_gain: float
    """The area by which `insertion` lies above it."""


def deletion_curves(
    score: Score,
    image: Any,
    segments: np.ndarray,
    weights: np.ndarray,
    steps: int = 7,
    orders: int = 4,
    seed: int = 0,
    batch_size: int = 32,
    *,
    fill: Any = None,
) -> DeletionResult:
    """Args: regions go, or come, from the highest of `weights` down, in `steps` steps. The random curves are means
        over `orders` orders. The rest are as for `lime_image`.
    Returns: the curves, and the areas by which this order beats the random ones.
    Example:
        >>> score, image, regions = lambda x: x[:, 0, 0], np.eye(2), np.arange(4).reshape(2, 2)
        >>> assert cbmflow.explain.deletion_curves(score, image, regions, weights=[1, 0, 0, 0]).deletion_gain > 0
    """
    regions = Regions(score, image, segments, fill, batch_size)
    count, rng = regions.count, np.random.default_rng(seed)
    if np.size(weights) != count or min(steps, orders) < 1:
        raise ValueError(f"Give one weight for each of the {count} regions, and at least one step and one order.")
    rank = np.argsort(np.argsort(-np.ravel(weights), kind="stable"))
    taken = np.linspace(0, count, steps + 1).round()[:, None]
    # Steps that mirror each other let an order's deletion serve as its reverse's insertion.
    taken[steps // 2 + 1 :] = count - taken[: (steps + 1) // 2][::-1]
    # Each random order is followed by its reverse, so that no region comes early in all of them by luck.
    shuffled: list[np.ndarray] = []
    for number in range(orders):
        shuffled.append(count - 1 - shuffled[-1] if number % 2 else rng.permutation(count))
    shown = np.concatenate([side for ranks in [rank, *shuffled] for side in (ranks >= taken, ranks < taken)])
    distinct, inverse = np.unique(shown, axis=0, return_inverse=True)
    curves = regions.scores(distinct)[inverse.ravel(), 0].reshape(orders + 1, 2, steps + 1)
    shares, ours, random = taken[:, 0] / count, curves[0], curves[1:].mean(axis=0)
    areas = np.trapezoid(ours - random, shares)
    return DeletionResult(shares, ours[0], ours[1], random[0], random[1], -float(areas[0]), float(areas[1]))
