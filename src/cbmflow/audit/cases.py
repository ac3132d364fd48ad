"""Single decisions in depth, with the tests of their explanations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from cbmflow import explain
from cbmflow.audit.measures import log_odds
from cbmflow.audit.reasons import against, printed_value, unusual
from cbmflow.audit.regions import map_that_holds
from cbmflow.data.decode import ImageSource
from cbmflow.encoders.remembered import RememberingEncoder
from cbmflow.explain.settling import LEAST_R2, Explanation
from cbmflow.method.bottleneck import Bottleneck, Decision

_MAPPED = 3
_CLOSE = 1.0
"""A margin under this leaves the runner-up over a third as likely as the answer."""
_RIVALS = 2
_MOST_CONCEPTS = 200
_NEGLIGIBLE = 0.05
_CHECKS = ("r2", "left_out_r2", "samples", "effective_samples", "kernel_width", "seed", "seed_overlap", "width_overlap")


@dataclass(frozen=True)
class Case:
    data: dict[str, Any]
    """As JSON."""
    decision: Decision
    view: np.ndarray
    """The pixels that the backbone saw."""
    segments: np.ndarray


def _checks(lime: Explanation) -> dict[str, Any]:
    return {name: getattr(lime, name) for name in (*_CHECKS, "settled", "doubts")}


def _estimate(lime: Explanation, place: int) -> dict[str, float | None]:
    figures = {"weight": lime.weights[place], "low": lime.low[place], "high": lime.high[place]}
    return {name: float(value) if np.isfinite(value) else None for name, value in figures.items()}


def _opposed(slope: float, drop: float) -> bool:
    return bool(slope * drop < 0 and min(abs(slope), abs(drop)) >= _NEGLIGIBLE)


def _over_concepts(bottleneck: Bottleneck, z: np.ndarray, groups: list[list[str]], seed: int) -> dict[str, Any] | None:
    """LIME and occlusion over the concepts that the predicted class and its nearest rivals use."""
    coef, intercept = bottleneck.head()
    logits = coef @ (counted := bottleneck.counted(z)) + intercept
    leading = np.argsort(-logits, kind="stable")[: 1 + _RIVALS]
    stakes = abs(coef[leading]).max(axis=0) * (1 + abs(z))
    if not len(used := np.argsort(-stakes, kind="stable")[: min(np.count_nonzero(stakes), _MOST_CONCEPTS)]):
        return None

    def score(rows: np.ndarray) -> np.ndarray:
        return log_odds(logits + (bottleneck.counted(rows) - counted[used]) @ coef[:, used].T, leading[0])

    standardised = np.outer([-1, 1], np.ones(len(used)))  # stands in for the training activations
    lime = explain.lime_tabular(score, z[used], standardised, features=len(used), seed=seed)
    drops = explain.occlude_tabular(score, z[used], standardised).drops
    group_of = {name: group for group in groups for name in group}
    terms = [
        {
            "concept": (name := bottleneck.concepts[used[i]]),
            "activation": float(z[used[i]]),
            **_estimate(lime, place),
            "occlusion": float(drops[i]),
            "signs_differ": _opposed(lime.weights[place], drops[i]),
            "group": [other for other in group_of.get(name, []) if other != name],
        }
        for place, i in enumerate(lime.indices.tolist())
    ]
    return _checks(lime) | {"terms": terms}


def _what_if(bottleneck: Bottleneck, features: np.ndarray) -> dict[str, Any]:
    """What the page's sliders start from: the concepts of the leading classes, of the flips and of any override."""
    z, (coef, intercept) = bottleneck.transform(features)[0].astype(float), bottleneck.head()
    flips, logits = bottleneck.flips(features[0]), coef @ bottleneck.counted(z) + intercept
    leading = coef[np.argsort(-logits, kind="stable")[: 1 + _RIVALS]]
    stakes = abs(leading[0] - leading[1]) * (1 + abs(z))
    named = {change.concept for flip in (flips.smallest, flips.one_concept) if flip for change in flip.changes}
    first = {*bottleneck.overrides, *([flips.one_concept.changes[0].concept] if flips.one_concept else [])}
    shown = [j for j, name in enumerate(bottleneck.concepts) if leading[:, j].any() or name in named | first]
    shown.sort(key=lambda j: (bottleneck.concepts[j] not in first, -stakes[j]))
    sliders = [
        {"concept": bottleneck.concepts[j], "activation": float(z[j]), "evidence": bottleneck.evidence[j]}
        for j in shown
    ]
    described = asdict(flips)
    if flips.one_concept:
        described["one_concept"]["printed"] = printed_value(bottleneck, z, flips.one_concept)
    return {"logits": logits.tolist(), "rectified": bottleneck.rectified, "sliders": sliders, "flips": described}


def _regions(lime: explain.LimeResult, alone: Mapping[int, float]) -> Iterator[dict[str, Any]]:
    for index, weight in enumerate(lime.weights.tolist()):
        rows, columns = np.nonzero(lime.segments == index)
        yield {
            "box": [int(edge) for edge in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)],
            "pixels": len(rows),
            **_estimate(lime, index),
            "occlusion": alone.get(index),
            "signs_differ": _opposed(weight, alone.get(index, 0)),
        }


def explain_case(
    encoder: RememberingEncoder,
    bottleneck: Bottleneck,
    groups: list[list[str]],
    image: ImageSource,
    samples: int,
    seed: int,
) -> Case:
    """The maps explain the log-odds of the predicted class. The leading concepts are read off the same passes."""
    features = encoder.embed([view := encoder.view(image)])
    (decision,) = bottleneck.decide(features)
    k, logits = bottleneck.classes.index(decision.nearest), bottleneck.logits(features)[0]
    seen = [term.concept for term in decision.contributions if term.concept not in bottleneck.overrides]
    mapped = list(map(bottleneck.concepts.index, seen[:_MAPPED]))

    def score(views: np.ndarray) -> np.ndarray:
        features = encoder.embed(views)
        return np.column_stack([log_odds(bottleneck.logits(features), k), bottleneck.transform(features)[:, mapped]])

    found = map_that_holds(score, view, samples, seed)
    lime, curves = found.lime, found.curves
    occlusion = explain.occlude_image(score, view)
    top = np.sort(lime.indices)
    only_top = np.where(np.isin(lime.segments, top), lime.segments, len(lime.weights))
    drops_alone = explain.occlude_image(score, view, segments=only_top, fill=found.fill).drops
    alone = dict(zip(top.tolist(), drops_alone.tolist(), strict=False))
    maps = zip(mapped, lime.maps.tolist(), lime.maps_r2.tolist(), occlusion.maps.tolist(), strict=True)
    runner_up = bottleneck.classes[max((j for j in range(len(logits)) if j != k), key=logits.__getitem__)]
    z = bottleneck.transform(features)[0].astype(float)
    data = {
        **asdict(decision),
        "runner_up": runner_up,
        "unusual": unusual(bottleneck, z, decision.nearest) if decision.unknown else [],
        "against": against(bottleneck, z, runner_up),
        **_what_if(bottleneck, features),
        "lime": _checks(lime)
        | {"hidden": found.hidden, "top": lime.indices.tolist(), "regions": list(_regions(lime, alone))},
        "occlusion": {"log_odds": occlusion.score, "drops": occlusion.drops.tolist()},
        "concept_lime": _over_concepts(bottleneck, z, groups, seed),
        "concept_maps": [
            {"concept": bottleneck.concepts[j], "weights": weights, "r2": r2, "fits": r2 >= LEAST_R2, "drops": drops}
            for j, weights, r2, drops in maps
        ],
        "curves": {name: np.asarray(value).tolist() for name, value in vars(curves).items()},
    }
    return Case(data, decision, view, lime.segments)


def intervention(bottleneck: Bottleneck, overrides: Mapping[str, float], features: np.ndarray) -> dict[str, Any]:
    """What the overrides replace: the image's own activations, and the model's own answer."""
    (own,), z = bottleneck.decide(features), bottleneck.transform(features)[0].tolist()
    changes = [
        {"concept": concept, "before": z[bottleneck.concepts.index(concept)], "after": value}
        for concept, value in overrides.items()
    ]
    before = {"label_before": own.nearest, "probability_before": own.probability, "unknown_before": own.unknown}
    return {"changes": changes, **before}


def choose_examples(
    labels: Sequence[str], predicted: Sequence[str], margins: np.ndarray, count: int, seed: int
) -> dict[int, str]:
    """Rows with their kind, taking turns among the kinds. A margin is the lead of the first logit over the second.

    An image is typical if its margin is in the middle half of its class's right answers. An empty label is unknown.
    Typical images and near misses are taken in the order of the rows, so that a like model gets the same ones.
    """
    closest = np.argsort(margins, kind="stable").tolist()
    answers = defaultdict(list)
    for i in closest:
        if labels[i] in ("", predicted[i]):
            answers[predicted[i]].append(i)
    classes = np.random.default_rng(seed).permutation(sorted(answers)).tolist()
    central = [
        sorted(rows[len(rows) // 4 : len(rows) - len(rows) // 4], key=lambda i: (margins[i] < _CLOSE, i))
        for rows in map(answers.__getitem__, classes)
    ]
    wrong = [i for i in reversed(closest) if labels[i] not in ("", predicted[i])]
    queues = {
        "confident error": (i for i in wrong if margins[i] >= _CLOSE),
        "typical": (i for i in chain(*zip_longest(*central), *answers.values()) if i is not None),
        "near miss": (i for i in range(len(margins)) if margins[i] < _CLOSE),
    }
    chosen: dict[int, str] = {}
    for _ in range(count):
        for kind, queue in queues.items():
            if len(chosen) < count and (row := next((i for i in queue if i not in chosen), None)) is not None:
                chosen[row] = kind
    return dict(sorted(chosen.items(), key=lambda entry: entry[1]))
