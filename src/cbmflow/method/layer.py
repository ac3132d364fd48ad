"""The concept layer: a linear map from backbone features to CLIP's concept scores. It never sees a label."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from cbmflow.matrices import Matrix, spans
from cbmflow.method.algebra import product, read

HELD_OUT_ROWS = 2000


@dataclass(frozen=True)
class ConceptLayer:
    """``(features - centre) @ weight.T`` has mean 0 and deviation 1 on the training images."""

    centre: np.ndarray
    """(d,)"""
    weight: np.ndarray
    """(M, d). A concept that is constant gets zeros."""
    agreement: np.ndarray
    """(M,) cos-cubed with CLIP on the held-out images."""

    def transform(self, features: np.ndarray) -> np.ndarray:
        return (features - self.centre) @ self.weight.T

    def select(self, concepts: list[int]) -> "ConceptLayer":
        return ConceptLayer(self.centre, self.weight[concepts], self.agreement[concepts])

    def scaled(self, factors: np.ndarray) -> "ConceptLayer":
        return ConceptLayer(self.centre, self.weight * factors[:, None].astype(self.weight.dtype), self.agreement)


@dataclass(frozen=True)
class Lessons:
    """All that a layer learns from. It is to follow ``teacher @ texts.T``, whose rows are of length 1."""

    features: Matrix
    """(n, d)"""
    teacher: Matrix
    """(n, e)"""
    held_out_features: np.ndarray
    held_out_teacher: np.ndarray
    texts: np.ndarray
    """(M, e)"""

    def judge(self, device: torch.device, concepts: slice = slice(None)) -> Callable[[torch.Tensor], torch.Tensor]:
        """The function from weights (d, M) to each concept's held-out agreement."""
        x, images = (read(matrix, slice(None), device) for matrix in (self.held_out_features, self.held_out_teacher))
        x -= x.mean(0)
        target = cubed_direction(product(images, read(self.texts, concepts, device).T))
        return lambda weight: (cubed_direction(product(x, weight)) * target).sum(0)


def cubed_direction(values: torch.Tensor) -> torch.Tensor:
    """Each column centred, cubed and scaled to length 1. A constant column becomes zeros."""
    mean = values.mean(0)
    cubed = (values - mean) ** 3
    squares = cubed.square().sum(0)
    varies = squares > len(values) * (1e-5 * mean.double()) ** 6
    return cubed * (varies * squares.clamp(min=1e-30).rsqrt())


def cos_cubed(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each column: centre both over the rows, cube them, and take the cosine. A constant column scores 0."""
    return (cubed_direction(outputs) * cubed_direction(targets)).sum(0)


def standardise(weight: torch.Tensor, features: Matrix, lessons: Lessons) -> ConceptLayer:
    """The layer whose outputs are those of `weight` (d, M), standardised over `features`."""
    count = features.shape[0]
    origin = read(features, slice(1024), weight.device).mean(0)
    total, squares = origin.double() * 0, weight[0].double() * 0
    for rows in spans(count, 2048):
        x = read(features, rows, weight.device).sub_(origin)
        total += x.sum(0)
        squares += product(x, weight).square_().sum(0)
    shift = total / count
    deviation = (squares / count - (shift @ weight.double()) ** 2).clamp(min=0).sqrt().float()
    weight = torch.where(deviation > 1e-6 * (origin.abs() @ weight.abs()), weight / deviation, 0)
    arrays = (origin + shift).float(), weight.T.contiguous(), lessons.judge(weight.device)(weight)
    return ConceptLayer(*(array.cpu().numpy() for array in arrays))
