"""``cbmflow.ConceptBottleneck``"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from scipy.stats import entropy
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from cbmflow.concepts import filters, scoring
from cbmflow.estimators.head import ClassWeight, SparseHead, weights_in_loss
from cbmflow.estimators.inputs import as_labels, as_matrix, check_finite, finite_blocks
from cbmflow.matrices import Matrix, Subset, UnitRows
from cbmflow.method import adam, projection, rules
from cbmflow.method.algebra import choose_device
from cbmflow.method.layer import HELD_OUT_ROWS, ConceptLayer, Lessons, standardise
from cbmflow.method.sampling import Sample

Cutoff = float | Literal["auto"]
_LEAST_TEACHER_ROWS = 10
_HELD_OUT_TEACHER_ROWS = 600
_PRICE = 0.02
"""Over the count of classes, as the loss pulls on each class's weights that much less."""


class ConceptBottleneck(ClassifierMixin, TransformerMixin, BaseEstimator):
    """A label-free concept bottleneck model, on embeddings that you already have.

    Args:
        nec, lam, alpha, refit, class_weight: as for `SparseHead`.
        rules: ``"free"``; or ``"sensible"``, where a concept counts only above its average, and only for the classes
            that show it.
        contrast: score each concept against its alternatives in the pool. The paper scores it alone.
        layer: ``"fast"``, or ``"adam"`` for the paper's way of training the concept layer.
        steps, enough_agreement: the most cos-cubed steps of the fast layer, and the held-out agreement that ends them.
        presence, agreement: the cutoffs of filters 4 and 5, or ``"auto"``.
    Attributes:
        concepts_, agreement_: the names that the filters kept, and each one's held-out agreement with CLIP.
        dropped_: for every other name, the filter, score and threshold.
        coef_: (K, kept); intercept_: (K,); classes_: (K,)
        head_: the fitted `SparseHead`, with its gap and its curve.
    Example:
        >>> X = np.random.default_rng(0).normal(size=(60, 2))  # stands for both encoders' embeddings
        >>> y = np.where(X[:, 0] > X[:, 1], "rose", "daisy")
        >>> taught = {"teacher": X, "concepts": ["red", "white"], "concept_embeddings": np.eye(2)}
        >>> cbm = cbmflow.ConceptBottleneck(nec=1).fit(X, y, **taught)
    """

    def __init__(
        self,
        nec: float | Literal["auto"] = 10,
        *,
        rules: Literal["free", "sensible"] = "free",
        contrast: bool = True,
        lam: float | None = None,
        alpha: float = 0.99,
        refit: bool = True,
        class_weight: ClassWeight = None,
        layer: Literal["fast", "adam"] = "fast",
        steps: int = 200,
        enough_agreement: float = 0.85,
        presence: Cutoff = "auto",
        agreement: Cutoff = "auto",
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        self.nec = nec
        self.rules = rules
        self.contrast = contrast
        self.lam = lam
        self.alpha = alpha
        self.refit = refit
        self.class_weight = class_weight
        self.layer = layer
        self.steps = steps
        self.enough_agreement = enough_agreement
        self.presence = presence
        self.agreement = agreement
        self.seed = seed
        self.device = device

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """Returns: the paper's recipe (Adam, its cutoffs and the plain elastic net), with any `settings` on top.
        Example:
            >>> recipe = cbmflow.ConceptBottleneck.paper(lam=7e-4)
            >>> assert recipe.layer == "adam" and not recipe.refit
        """
        cutoffs = {"presence": filters.PAPER_PRESENCE, "agreement": filters.PAPER_AGREEMENT}
        return cls(**{"layer": "adam", "refit": False, "contrast": False, **cutoffs, **settings})

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        teacher: Any,
        concepts: Sequence[str],
        concept_embeddings: Any,
        validation: tuple[Any, Any] | None = None,
        proposed: Mapping[Any, Collection[str]] | None = None,
    ) -> Self:
        """Args:
            X, y: backbone features (N, d), and their labels. `validation` is another such pair, for the head.
            teacher: CLIP embeddings (n, e) of the first n rows. A fifth, at most 600, is held out for agreement.
            concepts, concept_embeddings: M names, and their CLIP embeddings (M, e).
            proposed: each class's own concepts. Sensible rules then keep to those, and to what goes with them.
        Returns: the fitted model.
        Example:
            >>> model = cbmflow.ConceptBottleneck(lam=0.1, refit=False).fit(X, y, **taught)
            >>> assert model.score(X, y) > 0.9
        """
        self._head().check_settings()
        features = check_finite(as_matrix(X, "X"), "X")
        as_labels(y, features.shape[0])
        images = check_finite(as_matrix(teacher, "teacher"), "teacher")
        texts = check_finite(as_matrix(concept_embeddings, "concept_embeddings", images.shape[1]), "concept_embeddings")
        names, taught = [str(name) for name in concepts], images.shape[0]
        if not len(set(names)) == len(names) == texts.shape[0]:
            raise ValueError(
                f"concepts has {len(names)} names, {len(set(names))} of them distinct, and concept_embeddings has "
                f"{texts.shape[0]} rows. Give each row a name of its own."
            )
        if not _LEAST_TEACHER_ROWS <= taught <= features.shape[0]:
            raise ValueError(
                f"teacher has {taught} rows. Give it the first rows of X: from {_LEAST_TEACHER_ROWS} to all "
                f"{features.shape[0]}."
            )
        order = np.random.default_rng(self.seed).permutation(taught)
        held, rest = map(np.sort, np.split(order, [min(taught // 5, _HELD_OUT_TEACHER_ROWS)]))
        embeddings, images = UnitRows(texts)[:], UnitRows(images)

        dropped = filters.absent(names, Subset(images, rest), embeddings, self.presence)
        present = self._left(names, dropped)
        if self.contrast:
            embeddings = scoring.against_the_pool(names, embeddings)
        embeddings = embeddings[present]
        lessons = Lessons(Subset(features, rest), Subset(images, rest), features[held], images[held], embeddings)
        layer, names = self.fit_layer(features, lessons), [names[j] for j in present]
        dropped |= filters.inexpressible(names, layer.agreement, self.agreement)
        kept = self._left(names, dropped)
        self.dropped_, names, barred = dropped, [names[j] for j in kept], None
        if proposed and self.rules == "sensible":
            own = np.array([np.isin(names, list(proposed.get(label, ()))) for label in np.unique(np.asarray(y))])
            some = np.arange(0, features.shape[0], -(-features.shape[0] // rules.CORRELATED_ROWS))
            barred = ~rules.plausible(own, layer.select(kept).transform(features[some]))
        return self.fit_head(features, y, layer.select(kept), names, validation, barred)

    def _left(self, names: list[str], dropped: filters.Drops) -> list[int]:
        if left := [j for j, name in enumerate(names) if name not in dropped]:
            return left
        last = dropped[names[0]]
        best = max(dropped[name].score for name in names)
        raise ValueError(
            f"No concept is left: the best has {last.filter} {best:.3f}, under {last.threshold:.3f}. Check that the "
            f"teacher's rows are the first rows of X, or lower {last.filter}."
        )

    def fit_layer(self, features: Matrix, lessons: Lessons) -> ConceptLayer:
        """The first half of `fit`, which is given no label.

        Returns: a layer that has learned from `lessons`, standardised over `features`.
        Example:
            >>> from cbmflow.method.layer import Lessons
            >>> teacher = X / np.linalg.norm(X, axis=1, keepdims=True)
            >>> layer = cbm.fit_layer(X, Lessons(X[:40], teacher[:40], X[40:], teacher[40:], texts=np.eye(2)))
        """
        if self.layer not in ("fast", "adam"):
            raise ValueError(f"layer must be 'fast' or 'adam', not {self.layer!r}.")
        device = choose_device(self.device)
        if self.layer == "adam":
            weight = adam.fit(lessons, self.seed, device)
        else:
            weight = projection.fit(lessons, self.steps, self.enough_agreement, self.seed, device)
        return standardise(weight, features, lessons)

    def fit_head(
        self,
        features: Matrix,
        y: Any,
        layer: ConceptLayer,
        concepts: list[str],
        validation: tuple[Any, Any] | None,
        barred: np.ndarray | None = None,
        patterns: int = 0,
        confirmed: int = 0,
    ) -> Self:
        """The second half of `fit`, which leaves `layer` as it is.

        Args: `concepts` names the layer's outputs. The last `patterns` of them have no real name, and are used only
            as far as they pay. `confirmed` counts the names that people have borne out. The rest are as for
            `SparseHead.fit`.
        Returns: the fitted model.
        Example:
            >>> other = cbmflow.ConceptBottleneck(lam=0.1, refit=False).fit_head(X, y, cbm.layer_, cbm.concepts_, None)
            >>> assert other.layer_ is cbm.layer_
        """
        y, unnamed = as_labels(y, features.shape[0]), np.arange(len(layer.weight)) >= len(layer.weight) - patterns
        if validation:
            held_out = check_finite(as_matrix(validation[0], "validation", features.shape[1]), "validation")
            validation = held_out, as_labels(validation[1], held_out.shape[0])
        sample = Sample(y)
        if sample.share == 1 or not self.refit or self.lam is not None:
            self.head_ = self._search(features, y, layer, validation, barred, unnamed, confirmed)[0]
        else:
            self.head_, ease = self._search(features, y, layer, validation, barred, unnamed, confirmed, sample)
            self._fit_again(features, y, layer, ease, sample.share)
        self.layer_, self.concepts_, self.agreement_ = layer, concepts, layer.agreement
        self.classes_, self.coef_, self.intercept_ = self.head_.classes_, self.head_.coef_, self.head_.intercept_
        self.n_features_in_ = features.shape[1]
        return self

    def _search(
        self,
        features: Matrix,
        y: np.ndarray,
        layer: ConceptLayer,
        validation: tuple[Matrix, np.ndarray] | None,
        barred: np.ndarray | None,
        unnamed: np.ndarray,
        confirmed: int,
        sample: Sample | None = None,
    ) -> tuple[SparseHead, np.ndarray]:
        """The best head, and the ease of each concept in it."""
        first, class_weight = features[:HELD_OUT_ROWS], self.class_weight
        sizes = np.unique(y, return_counts=True)[1]
        if sample:
            weights = sample.weights * weights_in_loss(class_weight, sample.classes, y)
            class_weight = dict(zip(sample.classes.tolist(), weights.tolist(), strict=True))
            (features, y), validation = sample.of(features, y), validation and sample.of(*validation)
        labels = np.unique(y, return_inverse=True)[1]
        usable = np.ones((labels.max() + 1, len(unnamed)), bool) if barred is None else ~barred
        if self.rules == "sensible":
            usable = rules.shown(features, labels, layer, usable, unnamed, 0 if self.nec == "auto" else self.nec)

        usable, competing = rules.for_nameless_classes(usable, unnamed)

        def attempt(ease: float) -> rules.Attempt[tuple[SparseHead, np.ndarray]]:
            allowed, eases = usable if ease else usable & ~competing, np.where(competing, ease or 1, 1)
            head = self._head().set_params(class_weight=class_weight)
            self._fit_on(head, layer, features, y, validation, ~allowed, eases)
            counted = self._counted(layer.transform(first))
            parts = rules.contribution_sizes(counted, head.coef_, head.intercept_)
            share = parts[competing].sum() / max(parts[competing | ~unnamed].sum(), 1e-30)
            return rules.Attempt((head, eases), head.loss_, float(share))

        if not usable[:, competing].any():
            return attempt(1).head
        blind_loss = entropy(np.ones(len(sizes)) if self.class_weight == "balanced" else sizes)
        return rules.with_fewest_patterns(attempt, float(blind_loss), confirmed / max(int((~unnamed).sum()), 1))

    def _fit_again(self, features: Matrix, y: np.ndarray, layer: ConceptLayer, ease: np.ndarray, share: float) -> None:
        """Fit the weights that were chosen on a `share` of the rows to all of them, which need that much less ridge."""
        head = self.head_
        used = np.flatnonzero(head.coef_.any(axis=0)).tolist() or [0]
        whole = self._head().set_params(lam=head.ridge_ * share, alpha=0, refit=False)
        self._fit_on(whole, layer.select(used), features, y, None, head.coef_[:, used] == 0, ease[used])
        head.coef_[:, used] = whole.coef_
        for name in ("intercept_", "nec_", "objective_", "gap_", "ridge_", "converged_", "class_weight"):
            setattr(head, name, getattr(whole, name))

    def _fit_on(
        self,
        head: SparseHead,
        layer: ConceptLayer,
        features: Matrix,
        y: np.ndarray,
        validation: tuple[Matrix, np.ndarray] | None,
        barred: np.ndarray,
        ease: np.ndarray,
    ) -> None:
        """The lower a concept's `ease` (M,) is under 1, the more a weight on it is penalised."""
        if self.rules == "free":
            head.coef_ = head.fit(features, y, validation, layer.scaled(ease), barred).coef_ * ease
            return
        if validation:
            validation = rules.Present(validation[0], layer), validation[1]
        prices = _PRICE / len(barred) * (1 / ease - 1)
        head.fit(rules.Present(features, layer), y, validation, barred=barred, prices=prices)

    def _counted(self, activations: np.ndarray) -> np.ndarray:
        return activations.clip(min=0) if self.rules == "sensible" else activations

    def _head(self) -> SparseHead:
        if self.rules not in ("free", "sensible"):
            raise ValueError(f"rules must be 'free' or 'sensible', not {self.rules!r}.")
        shared = ("nec", "lam", "alpha", "refit", "class_weight", "seed", "device")
        return SparseHead(positive=self.rules == "sensible", **{name: getattr(self, name) for name in shared})

    def transform(self, X: Any) -> np.ndarray:
        """Returns: concept activations (N, kept) of the features `X`, in deviations from the training mean.
        Example:
            >>> activations = cbm.transform(X)
            >>> assert np.allclose(activations.std(axis=0), 1, atol=0.01)
        """
        return np.concatenate(list(self._activations(X)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Returns: the concept of each column of `transform`. `input_features` is ignored.
        Example:
            >>> names = cbm.get_feature_names_out()
            >>> assert names.tolist() == ["red", "white"]
        """
        check_is_fitted(self, "coef_")
        return np.array(self.concepts_, dtype=object)

    def predict(self, X: Any) -> np.ndarray:
        """Returns: the label of each row of backbone features `X`.
        Example:
            >>> labels = cbm.predict([[3, 0], [0, 3]])
            >>> assert labels.tolist() == ["rose", "daisy"]
        """
        return np.concatenate([self.head_.predict(self._counted(z)) for z in self._activations(X)])

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns: probabilities (N, K) for the backbone features `X`, in the order of `classes_`.
        Example:
            >>> daisy, rose = cbm.predict_proba([[3, 0]])[0]
            >>> assert rose > daisy
        """
        return np.concatenate([self.head_.predict_proba(self._counted(z)) for z in self._activations(X)])

    def _activations(self, X: Any) -> Iterator[np.ndarray]:
        check_is_fitted(self, "coef_")
        return map(self.layer_.transform, finite_blocks(as_matrix(X, "X", self.n_features_in_), "X"))
