"""Choose which weights to keep and which to add, by what each would do to the loss after a refit."""

import torch

from cbmflow.method.newton import restrict
from cbmflow.method.solver import Solution, Solver, pack

_CANDIDATES = 96
_ROWS_A_COLUMN = 20


def _hessians(solver: Solver, at: Solution, index: torch.Tensor, free: torch.Tensor) -> torch.Tensor:
    blocks = solver.examples.curvature(at.theta, index, rows_a_column=_ROWS_A_COLUMN)
    extra = at.penalty.l2 * (index < solver.examples.columns) + solver.damping * blocks.diagonal(dim1=1, dim2=2) + 1e-14
    return restrict(blocks + torch.diag_embed(extra), free)


def _eliminate(matrices: torch.Tensor, vectors: torch.Tensor, pivots: torch.Tensor, where: torch.Tensor) -> None:
    """One step of Gaussian elimination in each class that `where` marks, in place."""
    classes = torch.arange(len(pivots), device=pivots.device)
    row = matrices[classes, pivots]
    direction = torch.where(where[:, None], row / row[classes, pivots, None], 0)
    vectors -= vectors[classes, pivots, None] * direction
    matrices.baddbmm_(direction[:, :, None], row[:, None, :], alpha=-1)


def _least(costs: torch.Tensor, count: int) -> torch.Tensor:
    """How many of each class's steps (K, steps), which are taken in order, make up the `count` cheapest."""
    worst = costs.cummax(1).values.flatten()
    taken = worst.argsort(stable=True)[:count]
    return torch.bincount(taken[worst[taken].isfinite()] // costs.shape[1], minlength=len(costs))


def prune(solver: Solver, at: Solution, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Remove the `count` weights that the rest of their class can best make up for. Returns theta and its support.

    To second order, removing a weight w costs w**2 over its diagonal entry in the inverse of its class's Hessian. The
    inverse is updated after each removal, so that of two concepts that stand in for each other only one goes.

    With positive weights, a class keeps its last while others have more. Without it, nothing would explain its answers.
    """
    index, free = pack(at.penalty.allowed)
    inverses = torch.cholesky_inverse(torch.linalg.cholesky(_hessians(solver, at, index, free)))

    def remove(quota: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        inverse, w, left = inverses.clone(), at.theta.gather(1, index), free & (index < solver.examples.columns)
        costs = []
        for step in range(max(1, int(quota.max()))):
            cost, pivots = torch.where(left, w**2 / inverse.diagonal(dim1=1, dim2=2).clamp(min=1e-30), torch.inf).min(1)
            going = (step < quota) & cost.isfinite()
            _eliminate(inverse, w, pivots, going)
            left &= ~(torch.nn.functional.one_hot(pivots, left.shape[1]).bool() & going[:, None])
            costs.append(torch.where(going, cost, torch.inf))
        return w, left, torch.stack(costs, dim=1)

    spare = at.penalty.allowed.sum(1)
    if at.penalty.positive and (spare - 1).clamp(min=0).sum() >= count:
        spare = (spare - 1).clamp(min=0)
    w, left, _ = remove(_least(remove(spare.clamp(max=count))[2], count))
    support = torch.zeros_like(at.theta, dtype=torch.bool).scatter_(1, index, left)[:, :-1]
    return at.theta.scatter(1, index, w * (left | (index == solver.examples.columns))), support


def grow(solver: Solver, at: Solution, usable: torch.Tensor, count: int) -> torch.Tensor:
    """The support with up to `count` more of the `usable` weights: one after another, those that add most to the rest.

    To second order, a weight gains its squared gradient over the curvature that its class's weights do not cover.
    """
    support = at.penalty.allowed
    outside = usable & ~support
    pull = at.penalty.pull(at.point.gradient[:, :-1])
    if at.penalty.positive:
        outside &= pull > 0
    pull = torch.where(outside, pull, -1)
    wanted = max(_CANDIDATES, 2 * -(-count // len(support)))
    candidates = torch.zeros_like(support).scatter_(1, pull.topk(min(wanted, pull.shape[1])).indices, True) & outside
    index, free = pack(support | candidates)
    blocks = _hessians(solver, at, index, free)
    left = torch.nn.functional.pad(candidates, (0, 1)).gather(1, index)
    inside = free & ~left
    slope = (at.point.gradient + at.penalty.l2 * torch.nn.functional.pad(at.theta[:, :-1], (0, 1))).gather(1, index)
    cross = blocks * inside[:, :, None]
    covered = torch.cholesky_solve(cross, torch.linalg.cholesky(restrict(blocks, inside)))
    slope, blocks = slope - (slope[:, None, :] @ covered)[:, 0], blocks - cross.mT @ covered
    gains, order = [], []
    for _ in range(max(1, min(int(left.sum(1).max()), count, 4 + 3 * count // len(support)))):
        gain = torch.where(left, slope**2 / blocks.diagonal(dim1=1, dim2=2).clamp(min=1e-30), -torch.inf)
        best, pivots = gain.max(1)
        _eliminate(blocks, slope, pivots, best.isfinite())
        left.scatter_(1, pivots[:, None], False)
        gains.append(best)
        order.append(pivots)
    taken = torch.arange(len(order), device=index.device) < _least(-torch.stack(gains, dim=1), count)[:, None]
    columns = torch.where(taken, index.gather(1, torch.stack(order, dim=1)), solver.examples.columns)
    return torch.nn.functional.pad(support, (0, 1)).scatter_(1, columns, True)[:, :-1]
