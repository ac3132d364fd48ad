"""``cbmflow.SparseHead``"""

import math
import warnings
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted

from cbmflow.estimators.inputs import as_labels, as_matrix, check_finite, describe_columns, finite_blocks, hold_out
from cbmflow.matrices import Matrix, Subset
from cbmflow.method import rarity
from cbmflow.method.algebra import choose_device
from cbmflow.method.head import HeadSearch
from cbmflow.method.layer import ConceptLayer
from cbmflow.method.loss import LabelledRows
from cbmflow.method.solver import Solution, Solver

ClassWeight = Mapping[Any, float] | Literal["auto", "balanced"] | None


def weights_in_loss(class_weight: ClassWeight, classes: np.ndarray, y: np.ndarray) -> np.ndarray:
    weights = compute_class_weight(None if class_weight == "auto" else class_weight, classes=classes, y=y)
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError("Every class weight must be above 0. To leave a class out, remove its rows.")
    return weights


class SparseHead(ClassifierMixin, BaseEstimator):
    """Multinomial logistic regression with few non-zero weights. It minimises

        weighted mean cross-entropy + lam * (alpha * |W|_1 + (1 - alpha) / 2 * |W|^2)

    with a free intercept. Columns are not scaled, so standardise them first.

    Args:
        nec: non-zero weights per class, on average; or ``"auto"``, the fewest that do about as well as any on the
            validation rows. Ignored if the penalty `lam` is given.
        positive: allow no weight below zero.
        refit: choose the weights by pruning and swaps (with `lam`, take its own), and fit them with only an L2
            penalty. If false, the result is the elastic net's.
        class_weight: ``"balanced"``, or a positive weight for each class. ``"auto"``, the pipeline's default, weights
            no row, and after the fit raises the intercept of each class that has under half the rows of the largest.
        tol: the duality gap to reach, as a share of the objective. The default is 1e-3, or 1e-7 for a small problem.
        max_iter: the most passes over the rows for any one solve. Stopping there gives a ConvergenceWarning.
    Attributes:
        coef_: (K, M), also for two classes; intercept_: (K,); classes_: (K,)
        objective_, gap_, converged_: of the last solve, whose optimum is at most `gap_` below `objective_`.
        nec_, lam_, ridge_: the NEC reached, where the path ended, and the last solve's L2 penalty.
        curve_: the ``.nec`` and ``.accuracy`` of the models passed on the way.
        loss_: the log loss to expect on other rows, by which ``nec="auto"`` chooses.
        n_iter_: passes over the rows, in all.
    Example:
        >>> X = np.random.default_rng(0).normal(size=(60, 3))
        >>> y = X.argmax(axis=1)
        >>> head = cbmflow.SparseHead(nec=1).fit(X, y)
        >>> assert np.count_nonzero(head.coef_) == 3  # one weight a class
    """

    def __init__(
        self,
        nec: float | Literal["auto"] = 10,
        *,
        positive: bool = False,
        lam: float | None = None,
        alpha: float = 0.99,
        refit: bool = True,
        class_weight: ClassWeight = None,
        tol: float | None = None,
        max_iter: int = 1000,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        self.nec = nec
        self.positive = positive
        self.lam = lam
        self.alpha = alpha
        self.refit = refit
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.seed = seed
        self.device = device

    def check_settings(self) -> None:
        """Raises: ValueError, if a setting is out of range. `fit` checks this first.
        Example:
            >>> unfitted = cbmflow.SparseHead(nec=5, alpha=0.5)
            >>> unfitted.check_settings()
        """
        by_nec = self.lam is None
        rules = {
            "nec must be above 0, or 'auto'": not by_nec
            or self.nec == "auto"
            or (isinstance(self.nec, Real) and 0 < float(self.nec) < math.inf),
            "lam must be above 0": self.lam is None or 0 < self.lam < math.inf,
            "alpha must be at most 1, and above 0 unless lam is given": 0 < self.alpha <= 1
            or (self.alpha == 0 and not by_nec),
            "tol must be above 0": self.tol is None or self.tol > 0,
            "max_iter must be at least 1": self.max_iter >= 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{rule}, in {self!r}.")

    def fit(
        self,
        X: Any,
        y: Any,
        validation: tuple[Any, Any] | None = None,
        layer: ConceptLayer | None = None,
        barred: np.ndarray | None = None,
        prices: np.ndarray | None = None,
    ) -> Self:
        """Args:
            X, y: rows (N, M) and their labels. `X` may be a memory map, and is read in blocks.
            validation: rows and labels that choose the refit's penalty and score `curve_`. Without it, a refit sets a
                tenth of the rows aside until its last solve, and the elastic net's curve is of training accuracy.
            layer: with one, the rows are backbone features, and the head is fitted to the layer's activations.
            barred: (K, M), marks weights that must stay zero.
            prices: (M,), a further L1 penalty on each column, for a `positive` head.
        Returns: the fitted head.
        Example:
            >>> net = cbmflow.SparseHead(lam=0.1, refit=False).fit(X[:40], y[:40], validation=(X[40:], y[40:]))
            >>> assert net.converged_
        """
        self.check_settings()
        if prices is not None and not self.positive:
            raise ValueError("prices need positive=True.")
        rows = as_matrix(X, "X")
        self.classes_, labels = np.unique(as_labels(y, rows.shape[0]), return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class. A classifier needs two or more.")
        weights = weights_in_loss(self.class_weight, self.classes_, self.classes_[labels])
        device, (centre, varies) = choose_device(self.device), describe_columns(rows, "X")
        if layer:
            centre, varies = layer.centre, abs(layer.weight).sum(axis=1) > 0

        def examples(matrix: Matrix, numbers: np.ndarray) -> LabelledRows:
            return LabelledRows(matrix, numbers, weights, centre, layer.weight if layer else None, device, prices)

        carved = (self.refit or (self.nec == "auto" and self.lam is None)) and validation is None
        if carved:
            fitting, held_out = (examples(Subset(rows, some), labels[some]) for some in hold_out(labels, self.seed))
        else:
            fitting = examples(rows, labels)
            held_out = examples(*self._validation(validation, rows.shape[1])) if validation else fitting
        tol = self._tol(fitting)
        usable = torch.tensor(varies, device=device).expand(len(weights), -1)
        if barred is not None:
            usable = usable & ~torch.tensor(barred, dtype=torch.bool, device=device)
        search = HeadSearch(Solver(fitting), usable, held_out, self.alpha, tol, self.max_iter, self.positive)
        solution = self._search(search)
        self.lam_, self.curve_, self.n_iter_ = search.lam, search.curve, fitting.passes
        self.loss_ = search.expected_loss(solution)
        if carved:
            del search, fitting, held_out
            whole = examples(rows, labels)
            tol = self._tol(whole)
            solution = Solver(whole).solve(solution.penalty, whole.evaluate(solution.theta), tol, self.max_iter)
            self.n_iter_ += whole.passes
        self._keep(solution, np.zeros(len(varies)) if layer else centre, tol)
        if self.class_weight == "auto":
            self.intercept_: np.ndarray = rarity.lifted(self.intercept_, labels, "auto")
        return self

    def _tol(self, examples: LabelledRows) -> float:
        return self.tol or (1e-7 if examples.dtype == torch.float64 else 1e-3)

    def _validation(self, validation: tuple[Any, Any], columns: int) -> tuple[Matrix, np.ndarray]:
        rows = check_finite(as_matrix(validation[0], "validation", columns), "validation")
        labels = as_labels(validation[1], rows.shape[0])
        if len(unknown := np.setdiff1d(labels, self.classes_)):
            raise ValueError(f"validation has the class '{unknown[0]}', which y lacks. Remove its rows.")
        return rows, np.searchsorted(self.classes_, labels)

    def _search(self, search: HeadSearch) -> Solution:
        if self.lam is None:
            if self.nec == "auto":
                budget = search.enough_weights(self.refit)
            else:
                budget = math.floor(self.nec * len(self.classes_) + 1e-9)
            return search.refitted(budget) if self.refit else search.plain(budget)
        solution = search.at_lambda(self.lam)
        if not self.refit:
            return search.note(solution)
        self._warn_if_short(solution, search.tol)
        return search.finish(search.choose_ridge(solution.support, solution.point))

    def _warn_if_short(self, solution: Solution, tol: float) -> None:
        if not solution.within(tol):
            message = (
                f"The solver stopped after {self.max_iter} passes, up to {solution.gap:.2g} above the optimum. Raise "
                "max_iter, or tol."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _keep(self, solution: Solution, centre: np.ndarray, tol: float) -> None:
        theta = solution.theta.cpu().numpy()
        self.coef_ = np.ascontiguousarray(theta[:, :-1])
        intercept = theta[:, -1] - self.coef_ @ centre
        self.intercept_ = intercept - intercept.mean()
        self.n_features_in_, self.nec_ = theta.shape[1] - 1, solution.size / len(theta)
        self.objective_, self.gap_, self.ridge_ = solution.objective, solution.gap, solution.penalty.l2
        self.converged_ = solution.within(tol)
        self._warn_if_short(solution, tol)

    def decision_function(self, X: Any) -> np.ndarray:
        """Returns: logits (N, K) of the rows `X`. For two classes, as in scikit-learn, the second's less the first's.
        Example:
            >>> logits = head.decision_function(X)
            >>> assert np.allclose(logits, X @ head.coef_.T + head.intercept_)
        """
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns: probabilities (N, K) for the rows `X`, in the order of `classes_`.
        Example:
            >>> probabilities = head.predict_proba([[0, 0, 3]])
            >>> assert probabilities[0, 2] > 0.9
        """
        return softmax(self._logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Returns: the label of each row of `X`.
        Example:
            >>> labels = head.predict([[3, 0, 0], [0, 0, 3]])
            >>> assert labels.tolist() == [0, 2]
        """
        numbers = np.concatenate([logits.argmax(axis=1) for logits in self._logit_blocks(X)])
        return self.classes_[numbers]

    def _logits(self, X: Any) -> np.ndarray:
        return np.concatenate(list(self._logit_blocks(X)))

    def _logit_blocks(self, X: Any) -> Iterator[np.ndarray]:
        check_is_fitted(self, "coef_")
        for block in finite_blocks(as_matrix(X, "X", self.n_features_in_), "X"):
            yield block @ self.coef_.T + self.intercept_
