"""Train the concept layer: a closed-form start, then cos-cubed steps."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from cbmflow.matrices import BLOCK_ROWS, spans
from cbmflow.method.algebra import covariance, product, read
from cbmflow.method.layer import Lessons, cubed_direction

_RIDGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_CONCEPTS_AT_ONCE = 128
_BLOCKS_A_STEP = 4
_STEP = 0.1
_MOMENTUM = 0.5
_LEAST_GAIN = 1e-3


def fit(lessons: Lessons, steps: int, enough: float, seed: int, device: torch.device) -> torch.Tensor:
    """Weights (d, M) that raise the mean cos-cubed with the teacher's scores.

    Ridge regression gives the start, and up to `steps` steps on the objective itself follow. Held-out agreement, on an
    even sample of the concepts, chooses the ridge and ends the steps.

    It also ends them on reaching `enough`. What is left to gain beyond that lies in directions where the images hardly
    vary, which is noise to a sparse head.
    """
    width, texts = lessons.features.shape[1], read(lessons.texts, slice(None), device)
    # The scores are linear in the teacher's embedding, so one solve in the features' eigenbasis serves every concept.
    moments = covariance(lessons.features, device, lessons.teacher)[1]
    moments = (moments / (unit := moments.diagonal().mean().clamp(min=1e-30))).float()
    variances, axes = torch.linalg.eigh(moments[:, :width])
    variances, cross = variances.clamp(min=0), product(texts, product(moments[:, width:].T, axes))
    some = slice(None, None, -(-len(texts) // _CONCEPTS_AT_ONCE))
    judge = lessons.judge(device, some)

    def place(ridge: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The ridge solution on whitened features, where one step size suits every backbone, and the way back."""
        damping = (variances + ridge).rsqrt()
        return torch.nn.functional.normalize(cross * damping, eps=1e-30), axes * (damping / float(unit.sqrt()))

    def score(free: torch.Tensor, whiten: torch.Tensor) -> float:
        return float(judge(product(whiten, free[some].T)).mean())

    ridge, best = _RIDGES[0], -np.inf
    for trial in _RIDGES:
        if (reached := score(*place(trial))) >= enough or reached < best - _LEAST_GAIN:
            break
        if reached > best:
            ridge, best = trial, reached

    (free, whiten), velocity = place(ridge), torch.zeros_like(cross)
    slope = _slope(lessons, texts, seed)
    for _ in range(steps if -np.inf < best < enough else 0):
        velocity = _MOMENTUM * velocity + product(slope(product(free, whiten.T)), whiten)
        gain = score(moved := free + _STEP * velocity, whiten) - best
        if gain > 0:
            free, best = moved, best + gain
        if not gain >= _LEAST_GAIN or best >= enough:
            break
    return product(whiten, free.T)


def _slope(lessons: Lessons, texts: torch.Tensor, seed: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function from weights (M, d) to the gradient of their cos-cubed, averaged over a few blocks of rows."""
    count = lessons.features.shape[0]
    blocks = np.array_split(np.random.default_rng(seed).permutation(count), -(-count // BLOCK_ROWS))
    turn = 0

    @lru_cache(maxsize=1)
    def block(number: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        x, images = (
            read(matrix, np.sort(blocks[number]), texts.device) for matrix in (lessons.features, lessons.teacher)
        )
        targets = [cubed_direction(product(images, some.T)) for some in texts.split(_CONCEPTS_AT_ONCE)]
        return x.sub_(x.mean(0)), targets

    def slope(weight: torch.Tensor) -> torch.Tensor:
        nonlocal turn
        total, taken = torch.zeros_like(weight), min(len(blocks), _BLOCKS_A_STEP)
        for _ in range(taken):
            x, targets = block((turn := turn + 1) % len(blocks))
            for some, target in zip(spans(len(weight), _CONCEPTS_AT_ONCE), targets, strict=True):
                z = product(x, weight[some].T)
                squared = z * z
                cubed = z.mul_(squared)
                inverse = torch.linalg.vecdot(cubed, cubed, dim=0).clamp(min=1e-20).rsqrt()
                along = torch.linalg.vecdot(cubed, target, dim=0) * inverse**2
                total[some] += 3 * inverse[:, None] * product(cubed.mul_(-along).add_(target).mul_(squared).T, x)
        return total / taken

    return slope
