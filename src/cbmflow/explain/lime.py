"""LIME over superpixels, and over the features of a table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import hadamard

from cbmflow.explain import settling
from cbmflow.explain.masking import Regions, Score, ask, with_opposites
from cbmflow.explain.settling import Explanation, Samples
from cbmflow.explain.tables import as_case, groups_around, standardised

_FIRST_ROWS = 5000


@dataclass(frozen=True)
class LimeResult(Explanation):
    """`weights` has an entry for every superpixel: what showing it adds to the score."""

    segments: np.ndarray
    """(height, width): the index of each pixel's superpixel."""
    maps: np.ndarray
    """(outputs - 1, superpixels): the same weights for each further output of the score, from the same samples."""
    maps_r2: np.ndarray
    """Their `left_out_r2`."""


@dataclass(frozen=True)
class TabularLimeResult(Explanation):
    """`weights` follows `indices`: the slope of the score, per standard deviation of that feature."""

    groups: list[list[int]]
    """Each of `indices` with the features that it correlates with beyond ±0.9. Which is chosen may be chance."""


def fold_over(features: int, pairs: int, rng: np.random.Generator) -> np.ndarray:
    """(2 * pairs, features) on and off: rows of a scrambled Hadamard matrix, each followed by its opposite.

    The columns are orthogonal, so no feature is mistaken for another, and the opposites cancel every interaction
    between two features, which random samples leave in as noise.
    """
    signs = hadamard(pairs, np.int8)[rng.permutation(pairs)][:, rng.permutation(pairs)[:features]]
    return with_opposites(signs * rng.choice([-1, 1], features) > 0)


def lime_image(
    score: Score,
    image: Any,
    samples: int = 256,
    segments: np.ndarray | None = None,
    seed: int = 0,
    batch_size: int = 32,
    *,
    kernel_width: float | None = None,
    features: int = 5,
    fill: Any = None,
    stop_early: bool = True,
    pairs: int = 32,
) -> LimeResult:
    """Hide halves of the superpixels, and fit a weighted ridge regression of the score on which were shown.

    Args:
        score, image: a function from up to `batch_size` images to their scores, and one (height, width, channels).
        samples: the most images to score. With `stop_early`, it stops once the top `features` have settled.
        segments: each pixel's region, or else `superpixels`.
        kernel_width: a sample's weight is ``exp(-d**2 / kernel_width**2)``, where d squared is the share of
            superpixels hidden. The default is the median d.
        fill: what hides a region: a colour, another image, or else the image's mean colour.
        pairs: the fewest pairs of opposite samples in a block. The first round draws two blocks.
    Returns: a weight for each superpixel, with its interval, and the checks.
    Example:
        >>> lime = cbmflow.explain.lime_image(lambda x: x[:, 0, 0], np.eye(3), segments=np.arange(9).reshape(3, 3))
        >>> assert lime.indices[0] == 0 and lime.settled  # the score reads the first pixel alone
    """
    _check(samples)
    regions = Regions(score, image, segments, fill, batch_size)
    block = 2 << (max(pairs, regions.count) - 1).bit_length()
    budget = samples - samples % 2
    streams = np.random.default_rng(seed).spawn(2)
    design = np.concatenate([fold_over(regions.count, block // 2, streams[b % 2]) for b in range(-(-budget // block))])

    def draw(start: int, stop: int) -> Samples:
        shown = design[start:stop]
        return Samples(shown, regions.scores(shown), 1 - shown.mean(axis=1), np.arange(start, stop) // block % 2)

    totals = [*range(2 * block, budget, block), budget] if stop_early else [budget]
    width = float(np.sqrt(np.median(1 - design.mean(axis=1)))) if kernel_width is None else kernel_width
    found, fit = settling.explain(draw, totals, width, features, seed, select=False, together=2)
    return LimeResult(**vars(found), segments=regions.segments, maps=fit.weights[:, 1:].T, maps_r2=fit.left_out_r2[1:])


def lime_tabular(
    predict: Score,
    x: Any,
    background: Any,
    samples: int = 5000,
    kernel_width: float | None = None,
    features: int = 5,
    seed: int = 0,
    *,
    correlated: bool = False,
) -> TabularLimeResult:
    """Fit the slopes of `predict`, from (n, features) to (n,), on the row `x` and Gaussian samples around it.

    Args:
        background: rows whose spread the samples take, each feature by itself.
        samples: a budget. Past the first 5,000, they are doubled only until the `features` steepest settle.
        kernel_width: a sample's weight is ``exp(-d**2 / kernel_width**2)``, with d in standard deviations. The
            default is the narrowest that leaves 800 effective samples.
        correlated: keep the background's correlations, so that the model is not asked about impossible rows.
            Without it, the steepest features are fitted again alone.
    Returns: the steepest features, their slopes per standard deviation, and the checks.
    Example:
        >>> lime = cbmflow.explain.lime_tabular(lambda rows: rows @ [1, 0, -3], [1, 1, 1], np.eye(3), features=2)
        >>> assert lime.indices.tolist() == [2, 0]
    """
    _check(samples)
    row, table = as_case(x, background)
    z, deviation = standardised(table)
    if not len(varying := np.flatnonzero(deviation)):
        raise ValueError("No feature varies in background. Give rows that differ, such as the training data.")
    mixing = np.linalg.qr(z[:, varying] / np.sqrt(len(z)), mode="r") if correlated else None
    rng = np.random.default_rng(seed)

    def draw(start: int, stop: int) -> Samples:
        steps = rng.standard_normal((stop - start, len(varying) if mixing is None else len(mixing)))
        steps = steps if mixing is None else steps @ mixing
        if start == 0:
            steps[0] = 0
        rows = np.tile(row, (len(steps), 1))
        rows[:, varying] += steps * deviation[varying]
        return Samples(steps, ask(predict, rows), (steps**2).sum(axis=1), np.arange(start, stop) % 2)

    # Fitted alone, the top features would take over the slopes of those that they are correlated with.
    alone = not correlated
    found, _ = settling.explain(draw, _doubling(samples), kernel_width, features, seed, select=alone, together=1)
    order = settling.strongest(found.weights, features)
    ordered = {name: getattr(found, name)[order] for name in ("weights", "low", "high")}
    indices, tied = varying[found.indices[order] if alone else order], varying[found.tied]
    places = {"indices": indices, "tied": tied}
    return TabularLimeResult(**vars(found) | ordered | places, groups=groups_around(z, indices.tolist()))


def _doubling(budget: int) -> Iterator[int]:
    total = _FIRST_ROWS
    while total < budget:
        yield total
        total *= 2
    yield budget


def _check(samples: int) -> None:
    if samples < 4:
        raise ValueError(f"samples is {samples}. LIME needs at least 4, and hundreds to settle.")
