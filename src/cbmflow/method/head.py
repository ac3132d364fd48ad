"""The sparse head at a requested lambda or NEC."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from cbmflow.method import selection
from cbmflow.method.loss import LabelledRows, Point
from cbmflow.method.solver import Penalty, Solution, Solver

_PATH_RATIO = 0.6
_PATH_LENGTH = 20
_NARROWINGS = 12
_NEAR_ENOUGH = 0.995
_SPARE = 8
_PRUNED_A_STEP = 0.15
_SWAP_ROUNDS = 8
_SWAPPED = 0.4
_LEAST_SWAP_GAIN = 0.001
_RIDGE_RATIO = 3.0
# A fit that only guides the search needs no proof that it is optimal.
_ROUGH_TOL = 0.1
_ROUGH_PASSES = 12
_REFIT_PASSES = 5


@dataclass(frozen=True)
class CurvePoint:
    nec: float
    accuracy: float


@dataclass
class HeadSearch:
    """`usable` (K, M) marks the weights that may be non-zero. `held_out` chooses the ridge and scores `curve`."""

    solver: Solver
    usable: torch.Tensor
    held_out: LabelledRows
    alpha: float
    tol: float
    max_passes: int
    lam: float = 0.0
    """Where the elastic-net path ended."""
    _accuracy: dict[int, float] = field(default_factory=dict)

    @property
    def curve(self) -> list[CurvePoint]:
        return [CurvePoint(size / len(self.usable), accuracy) for size, accuracy in sorted(self._accuracy.items())]

    def note(self, solution: Solution) -> Solution:
        self._accuracy[solution.size] = self.held_out.score(solution.theta)[1]
        return solution

    def at_lambda(self, lam: float, start: Point | None = None, rough: bool = False) -> Solution:
        self.lam = lam
        effort = (_ROUGH_TOL, min(_ROUGH_PASSES, self.max_passes)) if rough else (self.tol, self.max_passes)
        penalty = Penalty(lam * self.alpha, lam * (1 - self.alpha), self.usable)
        return self.solver.solve(penalty, start or self.solver.empty, *effort)

    def _path(self) -> Iterator[Solution]:
        """From the lambda at which the first weight leaves zero."""
        point = self.solver.empty
        lam = max(float((point.gradient[:, :-1] * self.usable).abs().max()) / self.alpha, 1e-12) * 1.001
        for step in range(_PATH_LENGTH):
            solution = self.at_lambda(lam * _PATH_RATIO**step, point, rough=True)
            point = solution.point
            yield solution

    def plain(self, budget: int) -> Solution:
        """The elastic net's own solution with close to `budget` weights, and no more."""
        for solution in map(self.note, self._path()):
            if solution.size > budget:
                break
            under, high = solution, self.lam
            if under.size == min(budget, self.usable.sum()):
                break
        over, low = solution, self.lam
        for _ in range(_NARROWINGS):
            if under.size >= _NEAR_ENOUGH * budget or low == high:
                break
            share = ((1 + _NEAR_ENOUGH) / 2 * budget - under.size) / (over.size - under.size)
            solution = self.at_lambda(high * (low / high) ** min(max(share, 0.05), 0.95), solution.point)
            if solution.size > budget:
                over, low = solution, self.lam
            else:
                under, high = solution, self.lam
        while (under := self.at_lambda(high, under.point)).size > budget:
            high *= 1.02
        return self.note(under)

    def refitted(self, budget: int) -> Solution:
        """Exactly `budget` weights, or all the usable ones, with no L1 penalty to shrink them.

        The path proposes more than that. They are pruned in steps, each followed by a refit. Then weights are added
        and pruned again for as long as that lowers the objective.
        """
        most = int(self.usable.sum())
        budget = min(budget, most)
        wanted = min(budget + max(budget // 2, _SPARE * len(self.usable)), (budget + most) // 2)
        for proposal in self._path():
            if proposal.size >= wanted:
                break
        current = self.choose_ridge(proposal.support, proposal.point)
        # Where a few weights separate the classes, the path ends short.
        while (size := int(current.penalty.allowed.sum())) < budget:
            current = self._refit(current, selection.grow(self.solver, current, self.usable, budget - size))
        current = self._prune(current, budget, noted=True)
        current = self._swap(self._refit(current, current.penalty.allowed), budget)
        best = self.finish(self.choose_ridge(current.penalty.allowed, current.point, current.penalty.l2))
        self._prune(best, len(self.usable), noted=True, share=2 * _PRUNED_A_STEP)
        return best

    def finish(self, rough: Solution) -> Solution:
        return self.note(self.solver.solve(rough.penalty, rough.point, self.tol, self.max_passes))

    def _refit(self, at: Solution, support: torch.Tensor, start: Point | None = None) -> Solution:
        penalty = Penalty(0, at.penalty.l2, support)
        return self.solver.solve(penalty, start or at.point, self.tol, min(_REFIT_PASSES, self.max_passes))

    def _prune(self, at: Solution, budget: int, noted: bool = False, share: float = _PRUNED_A_STEP) -> Solution:
        while (size := int(at.penalty.allowed.sum())) > budget:
            theta, support = selection.prune(self.solver, at, min(size - budget, math.ceil(share * size)))
            at = self._refit(at, support, self.solver.examples.evaluate(theta))
            if noted:
                self.note(at)
        return at

    def _swap(self, best: Solution, budget: int) -> Solution:
        count = min(max(len(self.usable), int(_SWAPPED * budget)), int(self.usable.sum()) - budget)
        for _ in range(_SWAP_ROUNDS if count else 0):
            trial = self._prune(self._refit(best, selection.grow(self.solver, best, self.usable, count)), budget)
            gain = 1 - trial.objective / best.objective
            if gain > 0:
                best = trial
            if gain < _LEAST_SWAP_GAIN:
                break
        return best

    def choose_ridge(self, support: torch.Tensor, start: Point, ridge: float | None = None) -> Solution:
        """Refit with only an L2 penalty, moved up or down for as long as the held-out log loss falls."""
        count = self.solver.examples.count

        def fit(l2: float, point: Point) -> tuple[float, Solution]:
            solution = self.solver.solve(Penalty(0, l2, support), point, self.tol, min(_ROUGH_PASSES, self.max_passes))
            return self.held_out.score(solution.theta)[0], solution

        least, best = fit(ridge or min(1, 5 / count), start)
        for ratio in (_RIDGE_RATIO, 1 / _RIDGE_RATIO):
            opening = best
            while 0.1 / count <= best.penalty.l2 * ratio <= 1:
                loss, solution = fit(best.penalty.l2 * ratio, best.point)
                if not loss < least:
                    break
                least, best = loss, solution
            if best is not opening:
                break
        return best
