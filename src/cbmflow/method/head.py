"""The sparse head at a requested lambda or NEC, or at the least NEC that does about as well as any."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from cbmflow.method import selection
from cbmflow.method.curve import CurvePoint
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
MOST_AUTO_NEC = 30
_STEADYING_ROWS = 50
_LOSS_FACTOR = 1.02
_LOSS_SLACK = 0.02


@dataclass
class HeadSearch:
    """`usable` (K, M) marks the weights that may be non-zero. `held_out` chooses the ridge and scores `curve`."""

    solver: Solver
    usable: torch.Tensor
    held_out: LabelledRows
    alpha: float
    tol: float
    max_passes: int
    positive: bool = False
    lam: float = 0.0
    """Where the elastic-net path ended."""
    _widest: Solution | None = None
    _scores: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By the count of weights, the expected loss and the held-out accuracy."""

    @property
    def curve(self) -> list[CurvePoint]:
        return [CurvePoint(size / len(self.usable), accuracy) for size, (_, accuracy) in sorted(self._scores.items())]

    def expected_loss(self, solution: Solution) -> float:
        """The held-out log loss. Few rows give it too much luck, so then the training loss steadies it."""
        trust = self.held_out.count / (self.held_out.count + _STEADYING_ROWS)
        trained = solution.point.loss - float((solution.theta @ self.solver.examples.prices).sum())
        return trust * self.held_out.score(solution.theta)[0] + (1 - trust) * trained

    def note(self, solution: Solution) -> Solution:
        self._scores[solution.size] = self.expected_loss(solution), self.held_out.score(solution.theta)[1]
        return solution

    def at_lambda(self, lam: float, start: Point | None = None, rough: bool = False) -> Solution:
        self.lam = lam
        effort = (_ROUGH_TOL, min(_ROUGH_PASSES, self.max_passes)) if rough else (self.tol, self.max_passes)
        penalty = Penalty(lam * self.alpha, lam * (1 - self.alpha), self.usable, self.positive)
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
        """Exactly `budget` weights, or all that can be used, with no L1 penalty to shrink them.

        The path proposes more than that. They are pruned in steps, each followed by a refit. Then weights are added
        and pruned again for as long as that lowers the objective.
        """
        budget = min(budget, int(self.usable.sum()))
        current = self._prune(self._fill(self._proposal(budget), budget), budget, noted=True)
        current = self._swap(self._fill(self._refit(current, current.penalty.allowed), budget), budget)
        best = self.finish(self.choose_ridge(current.penalty.allowed, current.point, current.penalty.l2))
        if best.size < int(best.penalty.allowed.sum()):  # another ridge has taken a positive weight to zero
            best = self.finish(self._fill(self._refit(best, best.support), budget))
        self._prune(best, len(self.usable), noted=True, share=2 * _PRUNED_A_STEP)
        return best

    def enough_weights(self, refit: bool) -> int:
        """The fewest that do about as well as any number up to MOST_AUTO_NEC a class.

        That is judged by log loss, which a small split measures more steadily than accuracy.
        """
        least, most = len(self.usable), MOST_AUTO_NEC * len(self.usable)
        if refit:
            self._prune(self.note(self._proposal(min(most, int(self.usable.sum())))), least, noted=True)
        else:
            for solution in map(self.note, self._path()):
                if solution.size > most:
                    break
        losses = {max(size, least): loss for size, (loss, _) in sorted(self._scores.items()) if size <= most}
        enough = _LOSS_FACTOR * min(losses.values()) + _LOSS_SLACK
        return min(size for size, loss in losses.items() if loss <= enough)

    def _proposal(self, budget: int) -> Solution:
        """Positive weights need no path, as most of them stay at zero anyway."""
        if self.positive:
            self._widest = self._widest or self._refit(self.choose_ridge(self.usable, self.solver.empty), self.usable)
            return self._widest
        wanted = min(budget + max(budget // 2, _SPARE * len(self.usable)), (budget + int(self.usable.sum())) // 2)
        for proposal in self._path():
            if proposal.size >= wanted:
                break
        return self.choose_ridge(proposal.support, proposal.point)

    def finish(self, rough: Solution) -> Solution:
        return self.note(self.solver.solve(rough.penalty, rough.point, self.tol, self.max_passes))

    def _refit(self, at: Solution, support: torch.Tensor, start: Point | None = None) -> Solution:
        penalty = replace(at.penalty, allowed=support)
        solution = self.solver.solve(penalty, start or at.point, self.tol, min(_REFIT_PASSES, self.max_passes))
        return replace(solution, penalty=replace(penalty, allowed=solution.support)) if self.positive else solution

    def _fill(self, at: Solution, budget: int) -> Solution:
        """Where a few weights separate the classes, the path ends short. Of positive weights, too few may help."""
        before = -1
        while before < (size := int(at.penalty.allowed.sum())) < budget:
            at, before = self._refit(at, selection.grow(self.solver, at, self.usable, budget - size)), size
        return at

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
            if gain > 0 and trial.size >= best.size:
                best = trial
            if gain < _LEAST_SWAP_GAIN:
                break
        return best

    def choose_ridge(self, support: torch.Tensor, start: Point, ridge: float | None = None) -> Solution:
        """Refit with only an L2 penalty, moved up or down for as long as the held-out log loss falls."""
        count = self.solver.examples.count

        def fit(l2: float, point: Point) -> tuple[float, Solution]:
            penalty = Penalty(0, l2, support, self.positive)
            solution = self.solver.solve(penalty, point, self.tol, min(_ROUGH_PASSES, self.max_passes))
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
