"""The concept layer: a linear map from backbone features to CLIP's concept scores. It never sees a label."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch

_RIDGES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
_ROWS_A_STEP = 4096
_PATIENCE = 30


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


def cos_cubed(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each column: centre both over the rows, cube them, and take the cosine. A constant column scores 0."""

    def direction(values: torch.Tensor) -> torch.Tensor:
        centred = values - values.mean(0)
        scale = centred.detach().abs().amax(0)
        varies = scale > 1e-6 * values.detach().abs().amax(0)
        return torch.nn.functional.normalize((centred * varies / scale.clamp(min=1e-30)) ** 3, dim=0)

    return (direction(outputs) * direction(targets)).sum(0)


def fit_concept_layer(
    features: np.ndarray,
    teacher: np.ndarray,
    held_out_features: np.ndarray,
    held_out_teacher: np.ndarray,
    texts: np.ndarray,
    steps: int = 200,
    enough: float = 0.85,
    seed: int = 0,
) -> ConceptLayer:
    """Maximise the mean cos-cubed between ``features @ W.T`` and ``P = teacher @ texts.T``.

    `features` is (N, d); `teacher` (N, e) and `texts` (M, e) have unit-length rows. Ridge regression gives the start,
    and up to `steps` steps of Adam on the objective follow. The held-out rows choose the ridge and the step to keep.

    Training stops once held-out agreement reaches `enough`. What is left to gain beyond it lies in directions where the
    images hardly vary, which is noise to a sparse head.
    """
    x, images, held_out, held_out_images, concepts = (
        torch.tensor(array, dtype=torch.float32)
        for array in (features, teacher, held_out_features, held_out_teacher, texts)
    )
    centre = x.mean(0)
    x, held_out = x - centre, held_out - centre
    held_out_scores = held_out_images @ concepts.T

    def agreement(weight: torch.Tensor) -> torch.Tensor:
        return cos_cubed(held_out @ weight, held_out_scores)

    # P is linear in the teacher's embedding, so one solve in the features' eigenbasis serves every concept.
    variances, axes = torch.linalg.eigh((x.T @ x).double() / len(x))
    variances, axes = variances.clamp(min=0).float(), axes.float()
    cross = axes.T @ (x.T @ (images - images.mean(0)) / len(x)) @ concepts.T
    unit = variances.mean().clamp(min=1e-12)
    reached = {r: float(agreement(axes @ (cross / (variances + r * unit)[:, None])).mean()) for r in _RIDGES}
    ridge = max(takewhile(lambda r: reached[r] < enough, _RIDGES), key=reached.__getitem__, default=_RIDGES[0])

    # Adam works on whitened features and unit-length columns, so that one step size suits every backbone.
    damping = (variances + ridge * unit).rsqrt()
    whiten = axes * damping
    free = torch.nn.functional.normalize(cross * damping[:, None], dim=0).requires_grad_()
    optimiser = torch.optim.Adam([free], lr=0.02 / len(free) ** 0.5)
    generator = torch.Generator().manual_seed(seed)
    white = x @ whiten
    best, best_score, best_step = whiten @ free.detach(), reached[ridge], 0
    for step in range(1, steps + 1):
        if best_score >= enough or step - best_step > _PATIENCE:
            break
        rows = torch.randperm(len(x), generator=generator)[:_ROWS_A_STEP]
        optimiser.zero_grad()
        (-cos_cubed(white[rows] @ free, images[rows] @ concepts.T).sum()).backward()
        optimiser.step()
        weight = whiten @ free.detach()
        if (score := float(agreement(weight).mean())) > best_score:
            best, best_score, best_step = weight, score, step

    deviation = (x @ best).std(0, correction=0)
    best = torch.where(deviation > 1e-6, best / deviation, 0)
    return ConceptLayer(centre.numpy(), best.T.contiguous().numpy(), agreement(best).numpy())
