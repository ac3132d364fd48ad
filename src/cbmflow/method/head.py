"""The sparse head at a requested NEC, and the dense probe that it is compared with."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from cbmflow.method.solver import Solution, loss_and_gradient, priors_only, solve

_PATH_RATIO = 0.6
_PATH_LENGTH = 16
_PROPOSED = 4
_PRUNED_A_STEP = 0.1
_RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)

Rows = tuple[np.ndarray, np.ndarray]
"""Standardised inputs (N, M), and labels (N,) from 0 to K - 1."""


@dataclass(frozen=True)
class Head:
    solution: Solution
    lam: float
    """Where on the elastic-net path the concepts were proposed."""
    ridge: float
    """The penalty of the refit."""


def fit_head(train: Rows, val: Rows, nec: float, alpha: float = 0.99) -> Head:
    """Fit a head with ``floor(nec * K)`` non-zero weights, or as many as there are concepts that vary.

    The elastic-net path proposes several times that many. They are pruned in steps, each followed by a refit without
    the L1 penalty, which had shrunk them. The last refit takes the ridge that suits `val` best.
    """
    z, y = train[0].astype(np.float64), train[1]
    classes = int(y.max()) + 1
    varies = np.tile(z.std(axis=0) > 1e-9, (classes, 1))
    budget = math.floor(nec * classes + 1e-9)
    support, lam = _propose(z, y, varies, min(_PROPOSED * budget, (budget + int(varies.sum())) // 2), alpha)
    solution, ridge = fit_ridge((z, y), val, support)
    if support.sum() > budget:
        while (size := int(support.sum())) > budget:
            support = _prune(z, solution, support, ridge, min(size - budget, math.ceil(_PRUNED_A_STEP * size)))
            solution = solve(z, y, ridge, 0, solution, support, tol=1e-4)
        solution, ridge = fit_ridge((z, y), val, support)
    return Head(solution, lam, ridge)


def _propose(z: np.ndarray, y: np.ndarray, allowed: np.ndarray, count: int, alpha: float) -> tuple[np.ndarray, float]:
    """The first `count` weights on the elastic-net path, and the lambda that reached them."""
    if count >= allowed.sum():
        return allowed, 0.0
    solution = priors_only(z, y)
    lam = float(abs(loss_and_gradient(z, y, solution)[1]).max() / alpha)
    for _ in range(_PATH_LENGTH):
        lam *= _PATH_RATIO
        solution = solve(z, y, lam, alpha, solution, allowed, tol=max(lam / 20, 1e-7))
        if np.count_nonzero(solution.coef) >= count:
            break
    # Where a few weights separate the classes the path ends short, and those nearest to entering it make up the count.
    pull = abs(loss_and_gradient(z, y, solution)[1])
    ranking = np.lexsort((-pull.ravel(), -abs(solution.coef).ravel(), ~allowed.ravel()))
    support = np.zeros_like(allowed)
    support.flat[ranking[:count]] = True
    return support, lam


def _prune(z: np.ndarray, solution: Solution, support: np.ndarray, ridge: float, count: int) -> np.ndarray:
    """Remove the `count` weights whose loss the rest of their class can best make up for.

    To second order, removing a weight w costs w**2 over its diagonal entry in the inverse of its class's Hessian. The
    inverse is updated after each removal, so that of two concepts that stand in for each other only one goes.
    """
    p = softmax(solution.logits(z), axis=1)
    weights, support = solution.coef.copy(), support.copy()
    columns = [np.flatnonzero(row) for row in support]
    inverses = []
    for k, used in enumerate(columns):
        x = np.column_stack([z[:, used], np.ones(len(z))])
        hessian = (x.T * (p[:, k] * (1 - p[:, k]))) @ x / len(z) + ridge * np.eye(x.shape[1])
        inverses.append(np.linalg.inv(hessian)[:-1, :-1])

    def costs(k: int) -> np.ndarray:
        left = support[k, columns[k]]
        cost = np.full(len(left), np.inf)
        cost[left] = weights[k, columns[k]][left] ** 2 / inverses[k].diagonal()[left]
        return cost

    cheapest = np.array([costs(k).min(initial=np.inf) for k in range(len(columns))])
    for _ in range(count):
        k = int(cheapest.argmin())
        j = int(costs(k).argmin())
        direction = inverses[k][j] / inverses[k][j, j]
        weights[k, columns[k]] -= weights[k, columns[k][j]] * direction
        inverses[k] -= np.outer(direction, inverses[k][j])
        support[k, columns[k][j]] = False
        cheapest[k] = costs(k).min()
    return support


def fit_ridge(train: Rows, val: Rows, support: np.ndarray | None = None) -> tuple[Solution, float]:
    """Logistic regression, with the L2 penalty lowered for as long as the log loss on `val` falls."""
    best, best_ridge = solve(*train, _RIDGES[0], 0, support=support), _RIDGES[0]
    for ridge in _RIDGES[1:]:
        solution = solve(*train, ridge, 0, best, support)
        if solution.log_loss(*val) > best.log_loss(*val):
            break
        best, best_ridge = solution, ridge
    return best, best_ridge


def fit_dense_probe(train: Rows, val: Rows) -> Solution:
    """A linear classifier on raw backbone features, with no concepts and no sparsity."""
    mean, deviation = train[0].mean(axis=0, dtype=np.float64), train[0].std(axis=0, dtype=np.float64)
    deviation = np.where(deviation > 1e-9, deviation, 1)
    solution, _ = fit_ridge(((train[0] - mean) / deviation, train[1]), ((val[0] - mean) / deviation, val[1]))
    coef = solution.coef / deviation
    return Solution(coef, solution.intercept - coef @ mean, solution.violation)
