"""Changes that a person makes to a trained head or concept layer."""

from dataclasses import dataclass

import numpy as np

MARGIN = 0.2
LEAST_ACTIVATION = 0.5
"""In standard deviations. The change of weight grows without bound as the activation nears 0."""


@dataclass(frozen=True)
class Correction:
    """`change` is added to the concept's weight for `label`, and taken from its weight for `predicted`."""

    label: int
    predicted: int
    concept: int
    change: float

    def applied(self, coef: np.ndarray) -> np.ndarray:
        coef = coef.copy()
        coef[self.label, self.concept] += self.change
        coef[self.predicted, self.concept] -= self.change
        return coef


def correction(z: np.ndarray, logits: np.ndarray, label: int, concept: int) -> Correction:
    """The paper's edit, after which `label` leads the predicted class by MARGIN on this image."""
    predicted = int(logits.argmax())
    return Correction(label, predicted, concept, float((logits[predicted] - logits[label] + MARGIN) / (2 * z[concept])))


def third_class(logits: np.ndarray, label: int) -> int | None:
    """The class that would win after a correction, which moves the two logits to either side of their mean."""
    predicted, others = int(logits.argmax()), logits.copy()
    others[[label, predicted]] = -np.inf
    return int(others.argmax()) if others.max() >= (logits[predicted] + logits[label] + MARGIN) / 2 else None


def correlations(z: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Of each column of `z` with `target`. A constant has none."""
    z, target = z - z.mean(axis=0), target - target.mean()
    return target @ z / np.maximum(np.linalg.norm(z, axis=0) * np.linalg.norm(target), 1e-12)


def carried(z: np.ndarray, target: np.ndarray) -> float:
    """The share of `target`'s variance that the columns of `z` predict, fitted on half of the rows."""
    x = np.column_stack([z, np.ones(len(z))])
    errors = target[1::2] - x[1::2] @ np.linalg.lstsq(x[::2], target[::2], rcond=1e-3)[0]
    return float(np.clip(1 - np.mean(errors**2) / max(target.var(), 1e-12), 0, 1))


def nuisance_directions(plain: np.ndarray, marked: np.ndarray, count: int = 4) -> np.ndarray:
    """(r, d): the main ways in which a nuisance moves features, from the same images without it and with it."""
    return np.linalg.svd(marked - plain, full_matrices=False)[2][: min(count, plain.shape[1] // 4)]


def erased(weight: np.ndarray, directions: np.ndarray, concepts: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """A concept layer's `weight` (M, d), made blind to `directions` (r, d) and uncorrelated with `concepts` (b, d)."""
    blind = np.eye(weight.shape[1]) - np.linalg.pinv(directions) @ directions
    weight, concepts = weight @ blind, concepts @ blind
    return weight - weight @ covariance @ concepts.T @ np.linalg.pinv(concepts @ covariance @ concepts.T) @ concepts
