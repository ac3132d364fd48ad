"""From backbone features to a decision: the concept layer and the head, as one module."""

import copy
import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from cbmflow.errors import UserError, among
from cbmflow.matrices import Matrix, spans
from cbmflow.method.familiarity import Familiarity
from cbmflow.method.flips import Flips, smallest_flips
from cbmflow.method.rules import contribution_sizes
from cbmflow.method.standing import STANDINGS, Standing, shown_as

ARRAYS = ("centre", "projection", "coef", "intercept")
_FAMILIAR = "familiarity."
_MOST_ACTIVATION = 1e6


@dataclass(frozen=True)
class Contribution:
    concept: str
    activation: float
    """In deviations from the training mean. Negative means below average, not absent."""
    weight: float
    contribution: float
    evidence: Standing = "unsupported"

    @property
    def phrase(self) -> str:
        return f"NOT {self.concept}" if self.activation < 0 else self.concept

    @property
    def shown(self) -> str:
        """The phrase, with a warning if the name is unsupported."""
        return shown_as(self.phrase, self.evidence)


@dataclass(frozen=True)
class Decision:
    """``bias + rest + sum of contributions == logit``"""

    label: str | None
    """None, if the image is `unknown`."""
    probability: float
    logit: float
    bias: float
    rest: float
    contributions: list[Contribution]
    """Largest first, whatever the sign."""
    unknown: bool
    """Whether the image is unlike the training images."""
    nearest: str
    """The best class in any case. The figures above are of this one."""

    @property
    def answer(self) -> str:
        """In words."""
        if self.unknown:
            return f"unknown, nearest to {self.nearest}"
        return f"{self.label} ({min(self.probability, 0.999):.1%})"

    def _repr_html_(self) -> str:
        """For notebooks."""
        terms = [(term.shown, term.contribution) for term in self.contributions]
        terms.append(("(bias and the rest)", self.bias + self.rest))
        scale, rows = max(abs(value) for _, value in terms) or 1, []
        for phrase, value in terms:
            bar = f"width:{8 * abs(value) / scale:.1f}em;height:1em;background:{'#2166ac' if value > 0 else '#c0392b'}"
            rows.append(
                f'<tr><td>{html.escape(phrase)}</td><td>{value:+.2f}</td><td><div style="{bar}"></div></td></tr>'
            )
        answer = html.escape(self.answer)
        if not self.unknown:
            answer = "<b>{}</b> {}".format(*answer.rsplit(" ", 1))
        return f"<p>{answer}</p><table>{''.join(rows)}</table>"


class Bottleneck:
    """``logits = ((features - centre) @ projection.T) @ coef.T + intercept``

    If it is `rectified`, an activation below zero counts as zero. `evidence` follows `concepts`.
    """

    def __init__(
        self,
        classes: Sequence[str],
        concepts: Sequence[str],
        arrays: Mapping[str, np.ndarray],
        rectified: bool = False,
        evidence: Sequence[Standing] | None = None,
    ) -> None:
        self.classes = list(classes)
        self.concepts = list(concepts)
        self.rectified = rectified
        self.evidence: list[Standing] = list(evidence) if evidence else ["unsupported"] * len(self.concepts)
        self.overrides: dict[str, float] = {}
        familiar = {name.removeprefix(_FAMILIAR): a for name, a in arrays.items() if name.startswith(_FAMILIAR)}
        self.familiarity = Familiarity.of(familiar) if familiar else None
        self.centre, self.projection, self.coef, self.intercept = (
            np.array(arrays[name], np.float32, order="C") for name in ARRAYS
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """As the constructor takes them."""
        familiar = vars(self.familiarity) if self.familiarity else {}
        return {name: getattr(self, name) for name in ARRAYS} | {_FAMILIAR + name: a for name, a in familiar.items()}

    @property
    def nec(self) -> float:
        """Non-zero weights per class, on average."""
        return int(np.count_nonzero(self.coef)) / len(self.classes)

    def activations(self, features: Any) -> Any:
        """This and `scores` run on tensors too, in `BottleneckModule`."""
        z = (features - self.centre) @ self.projection.T
        for concept, value in self.overrides.items():
            z[:, self.concepts.index(concept)] = value
        return z

    def overridden(self, concepts: Mapping[str, float]) -> "Bottleneck":
        """The same model with these activations fixed, whatever the image. 0 is the training average."""
        fixed = copy.copy(self)
        fixed.overrides = dict(self.overrides)
        for name, value in concepts.items():
            if not isinstance(value, Real) or not abs(float(value)) <= _MOST_ACTIVATION:
                raise UserError(
                    f"'{name}' cannot be {value}. Give standard deviations from the training average, such as 0."
                )
            fixed.overrides[among(name, self.concepts, "concept", "List all with: cbmflow concepts")] = float(value)
        return fixed

    def head(self) -> tuple[np.ndarray, np.ndarray]:
        """`coef` and `intercept` in float64."""
        return self.coef.astype(float), self.intercept.astype(float)

    def flips(self, features: np.ndarray) -> Flips:
        """For the features (d,) of one image."""
        z = self.transform(features[None])[0].astype(float)
        return smallest_flips(z, *self.head(), self.classes, self.concepts, self.rectified)

    def counted(self, activations: np.ndarray) -> np.ndarray:
        """What the weights multiply."""
        return activations.clip(min=0) if self.rectified else activations

    def evidence_share(self, blocks: Iterable[np.ndarray]) -> dict[Standing, float]:
        """Of the absolute contributions to the predicted classes, over some blocks of features."""
        sizes = np.zeros(len(self.concepts))
        for features in blocks:
            sizes += contribution_sizes(self.counted(self.transform(features)), *self.head())
        total, evidence = sizes.sum() or 1, np.array(self.evidence)
        return {standing: float(sizes[evidence == standing].sum() / total) for standing in STANDINGS}

    def scores(self, activations: Any) -> Any:
        return self.counted(activations) @ self.coef.T + self.intercept

    def transform(self, features: np.ndarray) -> np.ndarray:
        return self.activations(np.asarray(features, np.float32))

    def logits(self, features: np.ndarray) -> np.ndarray:
        return self.scores(self.transform(features))

    def declines(self, features: np.ndarray) -> np.ndarray:
        """Whether each row is unlike the training images."""
        return self.familiarity.excess(features) > 0 if self.familiarity else np.zeros(len(features), bool)

    def accuracy(self, features: Matrix, labels: np.ndarray) -> float:
        right = sum((self.logits(features[rows]).argmax(axis=1) == labels[rows]).sum() for rows in spans(len(labels)))
        return float(right / len(labels))

    def decide(self, features: np.ndarray, top: int | None = None) -> list[Decision]:
        """One decision a row, listing the `top` contributions, or every non-zero one."""
        z = self.transform(features)
        scores = self.scores(z)
        best = scores.argmax(axis=1)
        parts = (part.astype(float) for part in (z, scores, self.coef[best], self.intercept[best]))
        decisions = []
        declined = self.declines(features).tolist()
        for k, unknown, row, logits, weights, bias in zip(best.tolist(), declined, *parts, strict=True):
            terms = weights * self.counted(row)
            order = np.flatnonzero(terms)
            order = order[np.argsort(-abs(terms[order]), kind="stable")]
            listed = order[:top]
            decisions.append(
                Decision(
                    label=None if unknown else self.classes[k],
                    unknown=unknown,
                    nearest=self.classes[k],
                    probability=float(1 / np.exp(logits - logits[k]).sum()),
                    logit=float(bias + terms.sum()),
                    bias=float(bias),
                    rest=float(terms[order[len(listed) :]].sum()),
                    contributions=[
                        Contribution(
                            self.concepts[j], float(row[j]), float(weights[j]), float(terms[j]), self.evidence[j]
                        )
                        for j in listed
                    ],
                )
            )
        return decisions
