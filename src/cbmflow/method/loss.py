"""Labelled rows, and the passes over them that the solver needs: cross-entropy, its gradient and its curvature."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from cbmflow.errors import UserError
from cbmflow.matrices import BLOCK_ROWS, Matrix, spans
from cbmflow.method.algebra import product, read

RESIDENT_BYTES = 2**30
_DOUBLE_BELOW = 2e7
_MOST_CURVATURE = 250_000_000
_LEAST_LOG = -50.0


@dataclass(frozen=True)
class Point:
    """The cross-entropy at one `theta`."""

    theta: torch.Tensor
    loss: float
    gradient: torch.Tensor
    surprise: torch.Tensor
    """(K,) the mean of -log p for each class, over all rows."""


class LabelledRows:
    """The columns ``z = (features - centre) @ projection.T`` with labels from 0 to K - 1.

    A model is `theta`, float64 and (K, M + 1): the weights, then the intercept. The columns are held in memory if they
    fit in RESIDENT_BYTES. Otherwise each pass reads the features again, and multiplies them by ``theta @ projection``,
    so that the columns are never formed.

    `evaluate` adds each weight times its column's entry in `prices`. On positive weights, that is an L1 penalty.
    """

    def __init__(
        self,
        features: Matrix,
        labels: np.ndarray,
        class_weights: np.ndarray,
        centre: np.ndarray,
        projection: np.ndarray | None,
        device: torch.device,
        prices: np.ndarray | None = None,
    ) -> None:
        self.count, self.classes = len(labels), len(class_weights)
        self.columns = features.shape[1] if projection is None else len(projection)
        self.device = device
        self.dtype = torch.float64 if self.count * self.classes * self.columns < _DOUBLE_BELOW else torch.float32
        self.passes = 0
        self.prices = torch.tensor(np.pad(np.zeros(self.columns) if prices is None else prices, (0, 1)), device=device)
        self._features = features
        self._centre = torch.tensor(centre, device=device)
        self.labels = torch.tensor(labels, dtype=torch.int64, device=device)
        weights = class_weights[labels]
        self.weights = torch.tensor(weights / weights.sum(), device=device)
        self.priors = torch.tensor(np.bincount(labels, weights / weights.sum(), self.classes), device=device)
        self._basis = None
        if projection is not None:
            matrix = torch.tensor(projection, dtype=self.dtype, device=device)
            self._basis = torch.block_diag(matrix, matrix.new_ones(1, 1))
        self._resident: list[tuple[slice, torch.Tensor]] = []
        room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else RESIDENT_BYTES
        self._block = BLOCK_ROWS * (8 if device.type == "cuda" else 1)
        if self.count * self.columns * self.dtype.itemsize <= room:
            self._resident = [(rows, self._to_columns(x)) for rows, x in self._blocks()]
            self._basis = None

    def _blocks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        if self._resident:
            yield from self._resident
            return
        for rows in spans(self.count, self._block):
            x = read(self._features, rows, self.device, self._centre.dtype).sub_(self._centre)
            yield rows, torch.nn.functional.pad(x.to(self.dtype), (0, 1), value=1)

    def _to_columns(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._basis is None else product(x, self._basis.T)

    def _from_blocks(self, sums: torch.Tensor) -> torch.Tensor:
        return self._to_columns(sums.to(self.dtype)).double()

    def _log_probabilities(self, theta: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        theta = theta.to(self.dtype)
        folded = theta if self._basis is None else product(theta, self._basis)
        for rows, x in self._blocks():
            yield rows, x, product(x, folded.T).log_softmax(1)

    def priors_only(self) -> torch.Tensor:
        """The best model with no weights."""
        theta = self.priors.new_zeros(self.classes, self.columns + 1)
        theta[:, -1] = self.priors.log() - self.priors.log().mean()
        return theta

    def class_sums(self) -> torch.Tensor:
        """(K, M + 1): each class's rows, weighted and added up. Threads would add scattered rows in any order."""
        total, classes = self.priors.new_zeros(()), torch.arange(self.classes, device=self.device)
        for rows, x in self._blocks():
            shares = (classes[:, None] == self.labels[rows]) * self.weights[rows].to(self.dtype)
            total = total + product(shares, x).double()
        return self._from_blocks(total)

    def evaluate(self, theta: torch.Tensor) -> Point:
        self.passes += 1
        loss, surprise, gradient = theta.new_zeros(()), theta.new_zeros(self.classes), theta.new_zeros(())
        for rows, x, log_p in self._log_probabilities(theta):
            labels, weights = self.labels[rows, None], self.weights[rows]
            loss -= weights @ log_p.gather(1, labels)[:, 0].double()
            weights = weights.to(self.dtype)
            surprise -= weights @ log_p
            # Subnormal numbers would slow the product down many times over.
            residual = log_p.clamp_(min=_LEAST_LOG).exp_()
            residual.scatter_(1, labels, residual.gather(1, labels) - 1).mul_(weights[:, None])
            gradient = gradient + product(residual.T, x).double()
        return Point(
            theta, float(loss + (theta @ self.prices).sum()), self._from_blocks(gradient) + self.prices, surprise
        )

    def score(self, theta: torch.Tensor) -> tuple[float, float]:
        """Weighted log loss and accuracy."""
        loss = right = 0.0
        for rows, _, log_p in self._log_probabilities(theta):
            loss -= float(self.weights[rows] @ log_p.gather(1, self.labels[rows, None])[:, 0].double())
            right += float(self.weights[rows] @ (log_p.argmax(1) == self.labels[rows]).double())
        return loss, right

    def _in_doubt(
        self, theta: torch.Tensor, per_class: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """A sample for each class's own block of the Hessian, ``sum of weight * p * (1 - p) * z z'``.

        Yields columns (B, M + 1), with row numbers and the square roots of their weights, both (K, T). Few rows are in
        doubt for any one class, and priority sampling takes those, with weights that keep the sum unbiased.
        """
        generator = torch.Generator().manual_seed(0)
        for rows, x, log_p in self._log_probabilities(theta):
            p = log_p.clamp_(min=_LEAST_LOG / 2).exp_()
            doubt = (p * (1 - p) * self.weights[rows, None].to(self.dtype)).T.contiguous()
            taken = -(-per_class * len(x) // self.count)
            if taken >= len(x):
                chosen = torch.arange(len(x), device=self.device).expand(self.classes, -1)
            else:
                luck = torch.rand(len(x), generator=generator).clamp_(min=1e-9).to(doubt)
                priority, chosen = (doubt / luck).topk(taken + 1, sorted=False)
                threshold, last = priority.min(1, keepdim=True)
                doubt = doubt.gather(1, chosen).maximum(threshold).scatter_(1, last, 0)
            yield self._to_columns(x), chosen, doubt.sqrt_()

    def curvature(
        self, theta: torch.Tensor, index: torch.Tensor, shared: torch.Tensor | None = None, rows_a_column: int = 12
    ) -> torch.Tensor:
        """Each class's block of the Hessian, for its columns in `index` (K, S) and then the directions in `shared`."""
        size = index.shape[1] + (0 if shared is None else shared.shape[1])
        if self.classes * size**2 > _MOST_CURVATURE:
            raise UserError(
                f"{index.shape[1]} weights in one of {self.classes} classes are too many for the sparse solver's "
                "memory. Ask for a sparser head: lower nec, or raise lam or alpha."
            )
        blocks = theta.new_zeros(self.classes, size, size)
        for z, chosen, roots in self._in_doubt(theta, rows_a_column * max(index.shape[1], 64)):
            common = z[:, :0] if shared is None else product(z, shared)
            for some in spans(self.classes, self._classes_at_once(chosen.shape[1] * size)):
                own = z.take(chosen[some, :, None] * z.shape[1] + index[some, None, :])
                x = torch.cat([own, common[chosen[some]]], dim=2).mul_(roots[some, :, None])
                blocks[some] += x.mT @ x
        return blocks

    def main_axes(self, count: int) -> torch.Tensor:
        """(M + 1, count + 1) at most: roughly the directions in which the columns vary most, and the intercept's."""
        x = next(self._blocks())[1]
        z = self._to_columns(x[:: max(1, len(x) // 1024)])[:, :-1]
        axes = torch.randn(self.columns, min(count, self.columns), generator=torch.Generator().manual_seed(0)).to(z)
        for _ in range(3):
            axes = torch.linalg.qr(z.T @ (z @ axes)).Q
        return torch.block_diag(
            axes / (z @ axes).square().mean(0).sqrt().clamp(min=1e-4 * z.std() + 1e-30), z.new_ones(1, 1)
        )

    def _classes_at_once(self, numbers_each: int) -> int:
        return max(1, (2**27 if self.device.type == "cuda" else 2**20) // numbers_each)
