"""Multinomial logistic regression with an elastic-net penalty."""

from dataclasses import dataclass

import torch

from cbmflow.method.loss import LabelledRows, Point
from cbmflow.method.newton import Quadratic, extrapolate

_ROUND_STEPS = 12
_NEWCOMERS = 24
_SHARED_AXES = 24
_STALE_BELOW = 0.9


@dataclass(frozen=True)
class Penalty:
    """``l1 * |W|_1 + l2 / 2 * |W|^2``, with the weights outside `allowed` (K, M) held at zero.

    With `positive`, no weight may be below zero.
    """

    l1: float
    l2: float
    allowed: torch.Tensor
    positive: bool = False

    def pull(self, gradient: torch.Tensor) -> torch.Tensor:
        """How strongly the loss draws each weight from zero, in a direction that it may go."""
        return (-gradient).clamp(min=0) if self.positive else gradient.abs()

    def feasible(self, theta: torch.Tensor) -> torch.Tensor:
        """With zeros for the weights that may not be as they are."""
        kept = self.allowed & (theta[:, :-1] > 0) if self.positive else self.allowed
        return theta * torch.nn.functional.pad(kept, (0, 1), value=True)

    def of(self, theta: torch.Tensor) -> float:
        return float(self.l1 * theta[:, :-1].abs().sum() + self.l2 / 2 * theta[:, :-1].square().sum())


@dataclass(frozen=True)
class Solution:
    point: Point
    penalty: Penalty
    objective: float
    gap: float
    """The duality gap: the optimum is at most this far below `objective`."""

    @property
    def theta(self) -> torch.Tensor:
        return self.point.theta

    @property
    def support(self) -> torch.Tensor:
        return self.theta[:, :-1] != 0

    @property
    def size(self) -> int:
        return int(self.support.sum())

    def within(self, tol: float) -> bool:
        return self.gap <= tol * self.objective


def pack(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For a (K, M) mask: each class's columns as (K, S), the intercept's first, and which of them are not padding."""
    chosen = torch.nn.functional.pad(chosen, (0, 1), value=True)
    rank = chosen.to(torch.int8)
    rank[:, -1] = 2
    index = rank.argsort(dim=1, descending=True, stable=True)[:, : int(chosen.sum(1).max())]
    return index, chosen.gather(1, index)


class Solver:
    """Minimises ``mean cross-entropy + penalty``, with a free intercept.

    Each round takes a working set (the non-zero weights and the zeros that most want to move) and a quadratic model of
    the loss on it. Proximal Newton steps follow, and Anderson extrapolation over them makes up for what the model
    leaves out of how classes pull on each other.
    """

    def __init__(self, examples: LabelledRows) -> None:
        self.examples = examples
        self.empty = examples.evaluate(examples.priors_only())
        self.damping = 500 * torch.finfo(examples.dtype).eps + 1e-9
        self._class_sums = examples.class_sums()[:, :-1]
        self._axes = examples.main_axes(_SHARED_AXES)

    def solve(self, penalty: Penalty, start: Point, tol: float, passes: int) -> Solution:
        """Stop at a gap of `tol` times the objective, or after `passes` over the rows. The caller checks which."""
        limit = self.examples.passes + passes
        if not torch.equal(theta := penalty.feasible(start.theta), start.theta):
            start = self.examples.evaluate(theta)
        current, stride = self.judge(start, penalty), 1.0
        while not current.within(tol) and self.examples.passes < limit:
            current, stride = self._round(current, stride, tol, limit)
        return current

    def judge(self, point: Point, penalty: Penalty) -> Solution:
        return Solution(point, penalty, point.loss + penalty.of(point.theta), self._gap(point, penalty))

    def _round(self, current: Solution, stride: float, tol: float, limit: int) -> tuple[Solution, float]:
        """`stride` is the share of a step that is taken. It falls when a step overshoots, and recovers."""
        examples, penalty, opening = self.examples, current.penalty, current.objective
        index, free = pack(self._working_set(current))
        weight = (index < examples.columns).double()
        curvature = examples.curvature(current.theta, index, self._axes)
        floored = (weight > 0) & penalty.positive
        model = Quadratic(curvature, free, floored, penalty.l1 * weight, penalty.l2 * weight, self.damping)
        history: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        for _ in range(_ROUND_STEPS):
            w = current.theta.gather(1, index)
            target = model.minimise(w, current.point.gradient.gather(1, index) + penalty.l2 * weight * w)
            history.append((target, target - w, model.bend(target - w)))
            plain = stride < 1 or len(history) == 1
            proposal = w.lerp(target, stride) if plain else extrapolate(*map(torch.stack, zip(*history, strict=True)))
            if model.sparse and not plain:
                proposal = proposal * ((proposal * target > 0) | (weight == 0))
            trial = self.judge(examples.evaluate(current.theta.scatter(1, index, proposal)), penalty)
            if better := trial.objective <= current.objective + torch.finfo(examples.dtype).eps * max(1, opening):
                current, stride = trial, min(1.0, 2 * stride)
            else:
                history, stride = [], stride / 3 if plain else stride
            if current.within(tol) or examples.passes >= limit:
                break
            if better and (current.objective < _STALE_BELOW * opening or self._outgrown(current, index, free)):
                break
        return current, stride

    def _working_set(self, at: Solution) -> torch.Tensor:
        if not at.penalty.l1:
            return at.penalty.allowed
        pull = at.penalty.pull(at.point.gradient[:, :-1]) * (at.penalty.allowed & ~at.support)
        strongest = torch.zeros_like(at.support).scatter_(1, pull.topk(min(_NEWCOMERS, pull.shape[1])).indices, True)
        return at.support | (strongest & (pull > 0))

    def _outgrown(self, at: Solution, index: torch.Tensor, free: torch.Tensor) -> bool:
        """Whether there is now more to gain outside the working set than in it."""
        w, g, l1 = at.theta[:, :-1], at.point.gradient[:, :-1], at.penalty.l1
        slope = torch.where(w != 0, g + at.penalty.l2 * w + l1 * w.sign(), (at.penalty.pull(g) - l1).clamp(min=0))
        inside = torch.zeros_like(at.theta, dtype=torch.bool).scatter_(1, index, free)[:, :-1]
        return bool((slope * (at.penalty.allowed & ~inside)).norm() > (slope * inside).norm())

    def _gap(self, at: Point, penalty: Penalty) -> float:
        """An upper bound on the duality gap, from what one pass gives.

        The dual point starts as the predicted probabilities. They are mixed with a constant distribution until every
        class has its true share, as the free intercept requires, and may then be mixed with the labels until no
        gradient exceeds `l1`. Convexity bounds what each mixing costs.
        """
        priors, sums = self.examples.priors, self._class_sums
        predicted = priors + at.gradient[:, -1]
        share = (1 - priors / predicted.clamp(min=1e-300)).max().clamp(min=0)
        constant = (priors - (1 - share) * predicted).clamp(min=0)
        gradient = (1 - share) * at.gradient[:, :-1] + constant[:, None] * sums.sum(0) - share * sums
        gradient = (gradient + share * self.examples.prices[:-1]) * penalty.allowed
        linear = float(constant @ at.surprise + (gradient * at.theta[:, :-1]).sum())
        pull = penalty.pull(gradient)
        scale = min(1.0, penalty.l1 / max(float(pull.max()), 1e-300)) if pull.any() else 1.0
        gap = scale * linear + (1 - scale) * at.loss
        if penalty.l2:
            gap = min(gap, linear + float((pull - penalty.l1).clamp(min=0).square().sum()) / (2 * penalty.l2))
        return max(gap + penalty.of(at.theta), 0.0)
