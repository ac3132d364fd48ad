"""Multinomial logistic regression with an elastic-net penalty."""

import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import log_softmax
from threadpoolctl import ThreadpoolController


class ConvergenceWarning(UserWarning):
    pass


@dataclass(frozen=True)
class Solution:
    coef: np.ndarray
    """(K, M)"""
    intercept: np.ndarray
    """(K,)"""
    violation: float = 0.0
    """The largest violation of the optimality conditions; 0 at the exact optimum."""

    def logits(self, z: np.ndarray) -> np.ndarray:
        return z @ self.coef.T + self.intercept

    def log_loss(self, z: np.ndarray, y: np.ndarray) -> float:
        return float(-log_softmax(self.logits(z), axis=1)[np.arange(len(y)), y].mean())

    def accuracy(self, z: np.ndarray, y: np.ndarray) -> float:
        return float((self.logits(z).argmax(axis=1) == y).mean())


def priors_only(z: np.ndarray, y: np.ndarray) -> Solution:
    """The optimum with no weights. `y` holds each of 0 to K - 1."""
    log_counts = np.log(np.bincount(y))
    return Solution(np.zeros((len(log_counts), z.shape[1])), log_counts - log_counts.mean())


def loss_and_gradient(z: np.ndarray, y: np.ndarray, at: Solution) -> tuple[float, np.ndarray, np.ndarray]:
    """Mean cross-entropy, and its gradients for the weights and the intercepts."""
    log_p = log_softmax(at.logits(z), axis=1)
    rows = np.arange(len(y))
    residual = np.exp(log_p)
    residual[rows, y] -= 1
    return float(-log_p[rows, y].mean()), residual.T @ z / len(y), residual.mean(axis=0)


def solve(
    z: np.ndarray,
    y: np.ndarray,
    lam: float,
    alpha: float,
    start: Solution | None = None,
    support: np.ndarray | None = None,
    tol: float = 1e-5,
    max_steps: int = 5000,
) -> Solution:
    """Minimise ``mean cross-entropy + lam * (alpha * |W|_1 + (1 - alpha) / 2 * |W|^2)``, with a free intercept.

    `z` is (N, M) and `y` holds each of 0 to K - 1. Weights outside the boolean (K, M) `support` are zero. Each round
    fixes the signs of a working set (the non-zero weights and the zeros that most want to move), which makes the
    problem smooth with bounds, and gives that to L-BFGS-B. Warns if the violation is still above `tol` at the end.
    """
    z = np.asarray(z, dtype=np.float64)
    start = start or priors_only(z, y)
    allowed = np.ones(start.coef.shape, dtype=bool) if support is None else support
    current = Solution(start.coef * allowed, start.intercept)
    l1, l2 = lam * alpha, lam * (1 - alpha)
    while True:
        _, gradient, intercept_gradient = loss_and_gradient(z, y, current)
        gradient = gradient + l2 * current.coef
        active = current.coef != 0
        violations = allowed * np.where(active, abs(gradient + l1 * np.sign(current.coef)), abs(gradient) - l1)
        violation = float(max(violations.max(), abs(intercept_gradient).max()))
        if violation <= tol:
            break
        if max_steps <= 0:
            message = f"The solver stopped short of the optimum at lambda {lam:.3g}: violation {violation:.2g}."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
            break
        working = allowed
        if l1:
            wanting = np.where(active, 0, violations)
            room = min(max(int(active.sum()), 2 * len(current.coef)), wanting.size)
            working = active | ((wanting > 0) & (wanting >= np.partition(wanting, -room, axis=None)[-room]))
        signs = np.where(active, np.sign(current.coef), -np.sign(gradient))[working]
        current, steps = _descend(z, y, current, working, signs, l1, l2, tol / 2, max_steps)
        max_steps -= max(steps, 10)
    return Solution(current.coef, current.intercept - current.intercept.mean(), violation)


@cache
def _scipy_blas() -> ThreadpoolController:
    """SciPy's wheels bring a BLAS of their own, whose waiting threads take the cores from NumPy's at every step."""
    pools = ThreadpoolController()
    return pools.select(
        filepath=[p["filepath"] for p in pools.info() if Path(p["filepath"]).parent.name == "scipy.libs"]
    )


def _descend(
    z: np.ndarray,
    y: np.ndarray,
    start: Solution,
    working: np.ndarray,
    signs: np.ndarray,
    l1: float,
    l2: float,
    tol: float,
    max_steps: int,
) -> tuple[Solution, int]:
    columns = working.any(axis=0)
    used, mask, n = z if columns.all() else z[:, columns], working[:, columns], len(signs)

    def unpack(x: np.ndarray, where: np.ndarray) -> Solution:
        coef = np.zeros(where.shape)
        coef[where] = x[:n]
        return Solution(coef, x[n:])

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, intercept_gradient = loss_and_gradient(used, y, unpack(x, mask))
        w = x[:n]
        slope = np.concatenate([gradient[mask] + l1 * signs + l2 * w, intercept_gradient])
        return loss + l1 * (signs @ w) + l2 / 2 * (w @ w), slope

    side = np.concatenate([signs, np.zeros(len(start.intercept))])
    with _scipy_blas().limit(limits=1):
        result = minimize(
            objective,
            np.concatenate([start.coef[working], start.intercept]),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(np.where(side > 0, 0, -np.inf), np.where(side < 0, 0, np.inf)) if l1 else None,
            options={"gtol": tol, "ftol": 0, "maxiter": max_steps},
        )
    # L-BFGS-B counts a weight within `tol` of its bound as settled, however hard it is pushed there.
    stranded = (side * result.x <= tol) & (side * result.jac > tol) & bool(l1)
    return unpack(np.where(stranded, 0, result.x), working), result.nit
