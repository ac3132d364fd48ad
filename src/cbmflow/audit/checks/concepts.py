"""What each concept picks out, and how much the model leans on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.concepts.filters import PAPER_AGREEMENT
from cbmflow.data.dataset import Item
from cbmflow.explain import Importance, partial_dependence, permutation_importance
from cbmflow.matrices import Matrix, spans
from cbmflow.method.bottleneck import Bottleneck

SHUFFLED_IMAGES = 1000
_PICTURES_A_SIDE = 3000
"""Over all the concepts, so that the page stays small."""
_SWEPT = 6
_EXTREME = 600


@dataclass(frozen=True)
class PicturedImage:
    path: str
    sha256: str
    activation: float
    label: str


@dataclass(frozen=True)
class Profile:
    concept: str
    highest: list[PicturedImage]
    lowest: list[PicturedImage]
    group: int | None
    """Its place in the audit's `groups`."""
    weights: dict[str, float]
    """By class, for those that use it."""


@dataclass(frozen=True)
class Weight:
    """The probability that the right class loses, on average, when these concepts are shuffled among the images."""

    concepts: list[str]
    drop: float
    low: float
    high: float


@dataclass(frozen=True)
class Sweep:
    """The mean probability of the class that weighs a concept most, as that concept alone is changed."""

    concept: str
    label: str
    activations: list[float]
    probabilities: list[float]


def profiles(bottleneck: Bottleneck, groups: list[list[str]], items: Sequence[Item], features: Matrix) -> list[Profile]:
    """Those with the most weight first."""
    names = bottleneck.concepts
    distinct = np.sort(list({item.group: row for row, item in enumerate(items)}.values()))
    count = max(1, min(5, _PICTURES_A_SIDE // len(names), len(distinct) // 2))
    values, rows = np.zeros((0, len(names)), np.float32), np.zeros((0, len(names)), int)
    for some in (distinct[span] for span in spans(len(distinct), 2048)):
        values = np.vstack([values, bottleneck.transform(features[some])])
        rows = np.vstack([rows, np.broadcast_to(some[:, None], (len(some), len(names)))])
        order = values.argsort(axis=0)
        ends = np.vstack([order[:count], order[-count:]])
        values, rows = np.take_along_axis(values, ends, 0), np.take_along_axis(rows, ends, 0)
    group_of = {name: number for number, group in enumerate(groups) for name in group}
    coef, found = bottleneck.coef, []
    for j, name in enumerate(names):
        shown = [
            PicturedImage(items[row].path, items[row].sha256, round(value, 2), items[row].label)
            for row, value in zip(rows[:, j].tolist(), values[:, j].tolist(), strict=True)
        ]
        weights = {bottleneck.classes[k]: float(coef[k, j]) for k in np.argsort(-coef[:, j]) if coef[k, j]}
        found.append(Profile(name, shown[count:][::-1], shown[:count], group_of.get(name), weights))
    return sorted(found, key=lambda profile: -sum(map(abs, profile.weights.values())))


def influence(
    bottleneck: Bottleneck, groups: list[list[str]], features: np.ndarray, targets: np.ndarray, seed: int
) -> tuple[list[Weight], list[Sweep]]:
    """Permutation importance and partial dependence. `targets` numbers each row's right class."""
    coef, intercept = bottleneck.coef, bottleneck.intercept
    if len(features) < 2 or not len(used := np.flatnonzero(coef.any(axis=0))):
        return [], []
    z, coef, names = bottleneck.transform(features)[:, used], coef[:, used], [bottleneck.concepts[j] for j in used]
    sparse, column = csr_array(coef), {name: j for j, name in enumerate(names)}

    def chances(rows: np.ndarray) -> np.ndarray:
        return softmax(sparse @ bottleneck.counted(rows).T.astype(np.float32, order="C") + intercept[:, None], axis=0)

    together = [members for group in groups if (members := [column[name] for name in group if name in column])]
    together += [[j] for j in sorted(set(range(len(names))).difference(*together))]
    logits = (sparse @ bottleneck.counted(z).T + intercept[:, None]).astype(float)
    odds = np.exp((logits := logits - logits.max(axis=0)).clip(min=-_EXTREME))
    total, own = odds.sum(axis=0), odds[targets, np.arange(len(z))]

    def shuffled(members: list[int]) -> Importance:
        """Only the few classes that use these concepts are computed again."""
        users, before = np.flatnonzero(coef[:, members].any(axis=1)), bottleneck.counted(z[:, members])
        rest, is_own = (total - odds[users].sum(axis=0)).clip(min=0), users[:, None] == targets

        def right_chances(rows: np.ndarray) -> np.ndarray:
            change = coef[users][:, members] @ (bottleneck.counted(rows) - before).T
            after = np.exp((logits[users] + change).clip(-_EXTREME, _EXTREME))
            mine = np.where(is_own.any(axis=0), (after * is_own).sum(axis=0), own)
            return (mine / (rest + after.sum(axis=0))).clip(max=1)

        (found,) = permutation_importance(right_chances, z[:, members], [range(len(members))], 3, seed)
        return replace(found, features=members)

    ranked = sorted(map(shuffled, together), key=lambda found: -found.drop)

    def sweep(members: list[int]) -> Sweep:
        k, place = divmod(int(abs(coef[:, members]).argmax()), len(members))
        curve = partial_dependence(lambda rows: chances(rows)[k], z, members[place], points=12)
        return Sweep(names[members[place]], bottleneck.classes[k], curve.values.tolist(), curve.scores.tolist())

    weights = [Weight([names[j] for j in found.features], found.drop, found.low, found.high) for found in ranked]
    return weights, [sweep(found.features) for found in ranked[:_SWEPT]]


def _by_units(importance: list[Weight], units: np.ndarray) -> list[Weight]:
    """With the margins that hold even if the images of a unit all move alike."""
    wider = measures.design_effect(np.zeros(len(units)), units) ** 0.5 - 1
    return [
        replace(w, low=w.low - wider * (w.drop - w.low), high=w.high + wider * (w.high - w.drop)) for w in importance
    ]


class ConceptCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        model, known, fates = evidence.model.bottleneck, evidence.known, evidence.model.fates
        proposed, groups = [fate for fate in fates if fate.evidence != "unnamed"], evidence.model.groups or []
        scores = [fate.score for fate in proposed if fate.kept and fate.evidence != "confirmed" and fate.score]
        agreement = fmean(scores) if scores else None
        shuffled = (np.flatnonzero(known) if known.any() else np.arange(len(known)))[:SHUFFLED_IMAGES]
        targets = np.where(known, evidence.truth, evidence.answers)[shuffled]
        importance, dependence = influence(model, groups, evidence.test_features[shuffled], targets, evidence.seed)
        result = CheckResult()
        result.data = {
            "agreement": agreement,
            "concepts": fates,
            "groups": groups,
            "profiles": profiles(model, groups, evidence.items, evidence.features),
            "importance": _by_units(importance, evidence.units[shuffled]),
            "dependence": dependence,
        }
        patterns = model.evidence.count("unnamed")
        result.metrics = {
            "concepts_proposed": len(proposed),
            "concepts_kept": len(model.concepts),
            "patterns": patterns,
        }
        if agreement is not None:
            result.metrics["agreement"] = agreement
        if agreement is not None and agreement < PAPER_AGREEMENT:
            result.report(
                "weak_concepts",
                "warning",
                f"The concepts agree poorly with CLIP ({agreement:.2f} on average), so their names may not say what "
                "they measure.",
                "Add images, or use the teacher as the backbone.",
            )
        if evidence.model.groups is None:
            result.not_checked = [
                "Which concepts are correlated: this model does not record it, so each is taken by itself."
            ]
        return result
