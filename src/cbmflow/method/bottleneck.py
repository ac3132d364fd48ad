"""From backbone features to a decision: the concept layer and the head, as one module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax


@dataclass(frozen=True)
class Contribution:
    concept: str
    activation: float
    """In deviations from the training mean. Negative means below average, not absent."""
    weight: float
    contribution: float

    @property
    def phrase(self) -> str:
        return f"NOT {self.concept}" if self.activation < 0 else self.concept


@dataclass(frozen=True)
class Decision:
    """``bias + rest + sum of contributions == logit``"""

    label: str
    probability: float
    logit: float
    bias: float
    rest: float
    contributions: list[Contribution]
    """Largest first, whatever the sign."""


class Bottleneck(torch.nn.Module):
    """``logits = ((features - centre) @ projection.T) @ coef.T + intercept``"""

    centre: torch.Tensor
    projection: torch.Tensor
    coef: torch.Tensor
    intercept: torch.Tensor

    def __init__(self, classes: Sequence[str], concepts: Sequence[str], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.classes = list(classes)
        self.concepts = list(concepts)
        for name in ("centre", "projection", "coef", "intercept"):
            self.register_buffer(name, torch.tensor(arrays[name], dtype=torch.float32).contiguous())

    @property
    def nec(self) -> float:
        """Non-zero weights per class, on average."""
        return int(self.coef.count_nonzero()) / len(self.classes)

    def activations(self, features: torch.Tensor) -> torch.Tensor:
        return (features - self.centre) @ self.projection.T

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.activations(features) @ self.coef.T + self.intercept

    def transform(self, features: np.ndarray) -> np.ndarray:
        """`activations`, for an array."""
        return self.activations(torch.tensor(features, device=self.coef.device)).cpu().numpy()

    def logits(self, features: np.ndarray) -> np.ndarray:
        return self(torch.tensor(features, device=self.coef.device)).cpu().numpy()

    def decide(self, features: np.ndarray, top: int | None = None) -> list[Decision]:
        """One decision a row, listing the `top` contributions, or every non-zero one."""
        activations = self.activations(torch.tensor(features, device=self.coef.device))
        z, coef, intercept = (tensor.cpu().double().numpy() for tensor in (activations, self.coef, self.intercept))
        decisions = []
        for row, logits in zip(z, z @ coef.T + intercept, strict=True):
            k = int(logits.argmax())
            terms = coef[k] * row
            order = np.argsort(-abs(terms), kind="stable")[: np.count_nonzero(terms)]
            listed = order[:top]
            decisions.append(
                Decision(
                    label=self.classes[k],
                    probability=float(softmax(logits)[k]),
                    logit=float(logits[k]),
                    bias=float(intercept[k]),
                    rest=float(terms[order[len(listed) :]].sum()),
                    contributions=[
                        Contribution(self.concepts[j], float(row[j]), float(coef[k, j]), float(terms[j]))
                        for j in listed
                    ],
                )
            )
        return decisions
