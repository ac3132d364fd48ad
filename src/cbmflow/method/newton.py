"""The quadratic model behind one step of the solver."""

import torch

_ADMM_STEPS = 30
_ADMM_WEIGHT = 0.1
_SHIFT_SHARE = 0.99


def times(blocks: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return (vectors[:, None, :] @ blocks)[:, 0]


def restrict(blocks: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """The blocks with the identity in place of the rows and columns that are not `kept`."""
    return blocks * (kept[:, :, None] & kept[:, None, :]) + torch.diag_embed(~kept)


def _identity(like: torch.Tensor) -> torch.Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


class Quadratic:
    """``gradient . d + d' H d / 2 + l1 . |w + d|`` over a step d (K, S), which is zero where `free` is not set.

    H has a block for each class, less a low-rank term. Adding one function to every logit changes no probability, and
    the blocks alone would take such steps for steep. `curvature` is (K, S + R, S + R): after each class's own columns
    come R that all share, and H charges a step only for what is left after the best common shift along those.

    Where `floored` is set, w + d stays at zero or above. Inside, each variable is scaled to unit curvature.
    """

    def __init__(
        self,
        curvature: torch.Tensor,
        free: torch.Tensor,
        floored: torch.Tensor,
        l1: torch.Tensor,
        l2: torch.Tensor,
        damping: float,
    ) -> None:
        size = free.shape[1]
        blocks = restrict(curvature[:, :size, :size] + torch.diag_embed(l2 + 1e-14), free)
        self.scale = blocks.diagonal(dim1=1, dim2=2).sqrt()
        self.blocks = blocks / self.scale[:, :, None] / self.scale[:, None, :] + damping * _identity(blocks)
        shared = curvature[:, size:, size:].sum(0)
        root = torch.linalg.cholesky(shared / _SHIFT_SHARE + (damping * shared.trace() + 1e-14) * _identity(shared))
        cross = (curvature[:, :size, size:] * (free / self.scale)[:, :, None]).flatten(0, 1)
        self.shifts = torch.linalg.solve_triangular(root.T, cross, upper=True, left=False)
        self.free, self.sparse = free, bool(l1.any() or floored.any())
        limit = l1 / self.scale / _ADMM_WEIGHT
        self.dual_bounds = torch.where(floored, -torch.inf, -limit), limit
        shifted = self.blocks + _ADMM_WEIGHT * self.sparse * _identity(blocks)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(shifted))
        spread = (self.inverse @ self.shifts.view(*free.shape, -1)).flatten(0, 1)
        root = torch.linalg.cholesky(_identity(shared) - self.shifts.T @ spread)
        self.woodbury = torch.linalg.solve_triangular(root.T, spread, upper=True, left=False)

    def _bend(self, d: torch.Tensor) -> torch.Tensor:
        return times(self.blocks, d) - (self.shifts @ (d.flatten() @ self.shifts)).view_as(d)

    def _unbend(self, g: torch.Tensor) -> torch.Tensor:
        return times(self.inverse, g) + (self.woodbury @ (g.flatten() @ self.woodbury)).view_as(g)

    def bend(self, step: torch.Tensor) -> torch.Tensor:
        """``H @ step``"""
        return self._bend(step * self.scale) * self.scale

    def minimise(self, weights: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """The weights after the step."""
        w, g = weights * self.scale, gradient * self.free / self.scale
        if not self.sparse:
            return (w - self._unbend(g)) / self.scale
        z, dual = w, (-g / _ADMM_WEIGHT).clamp(*self.dual_bounds)
        for _ in range(_ADMM_STEPS):
            x = w + self._unbend(_ADMM_WEIGHT * (z - w - dual) - g)
            relaxed = z + 1.7 * (x - z) + dual
            dual = relaxed.clamp(*self.dual_bounds)
            z = relaxed - dual
        return z / self.scale


def extrapolate(targets: torch.Tensor, steps: torch.Tensor, bent: torch.Tensor) -> torch.Tensor:
    """Anderson's rule: mix the targets in the proportions that make the mixed step shortest, as H measures it."""
    inner = steps.flatten(1) @ bent.flatten(1).T
    scale = inner.diagonal().clamp(min=1e-300).sqrt()
    mix = torch.linalg.solve(inner / scale / scale[:, None] + 1e-8 * _identity(inner), scale.min() / scale) / scale
    return torch.einsum("h,hks->ks", mix / mix.sum(), targets)
