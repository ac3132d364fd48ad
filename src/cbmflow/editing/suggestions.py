"""Corrections for the commonest confusions: chosen on some images, and scored on others."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from cbmflow.audit import measures
from cbmflow.method import editing, rarity
from cbmflow.method.editing import Correction

_CONFUSIONS = 20
_IMAGES = 48
_CONCEPTS = 16
_PER_CONCEPT = 6


@dataclass(frozen=True)
class Score:
    images: int
    fixed: int
    broken: int
    lead: measures.Lead
    """In accuracy, over the unedited model."""


@dataclass(frozen=True)
class Suggestion:
    row: int
    """The image to make it on."""
    correction: Correction
    confused: int
    """How many of the images that chose it are confused in this way."""
    gain: int
    """Fixed less broken, among those images. It is the best of many tries, so it promises too much."""


def score(
    z: np.ndarray,
    labels: np.ndarray,
    coef: np.ndarray,
    intercept: np.ndarray,
    edited: np.ndarray,
    units: np.ndarray | None = None,
) -> Score:
    before, after = ((z @ weights.T + intercept).argmax(axis=1) == labels for weights in (coef, edited))
    fixed, broken = int((after & ~before).sum()), int((before & ~after).sum())
    return Score(len(labels), fixed, broken, measures.lead(after, before, units))


def _best(
    z: np.ndarray,
    labels: np.ndarray,
    logits: np.ndarray,
    label: int,
    predicted: int,
    barred: Collection[int],
    weights: np.ndarray,
) -> Suggestion | None:
    answers = logits.argmax(axis=1)
    wrong = np.flatnonzero((labels == label) & (answers == predicted))
    possible = [row for row in wrong[:_IMAGES] if editing.third_class(logits[row], label) is None]
    if not possible:
        return None
    rest = np.delete(logits, [label, predicted], axis=1).max(axis=1, initial=-np.inf)
    pair = np.isin(labels, (label, predicted))
    right_otherwise = ~pair & (logits[np.arange(len(labels)), labels] >= rest)

    def gains(made: Correction) -> np.ndarray:
        shift = made.change * z[:, made.concept]
        ours, theirs = logits[:, label] + shift, logits[:, predicted] - shift
        right = (labels == label) & (ours > np.maximum(theirs, rest))
        right |= (labels == predicted) & (theirs > np.maximum(ours, rest))
        right |= right_otherwise & (rest > np.maximum(ours, theirs))
        return right.astype(int) - (answers == labels)

    # The concepts on which the mistakes differ most from the images that rightly get that answer.
    rightly = z[(labels == predicted) & (answers == predicted)]
    apart = z[wrong].mean(axis=0) - (rightly.mean(axis=0) if len(rightly) else 0)
    apart[list(barred)] = 0
    tries = []
    for concept in np.argsort(-abs(apart), kind="stable")[: min(_CONCEPTS, np.count_nonzero(apart))].tolist():
        rows = [row for row in possible if z[row, concept] * np.sign(apart[concept]) >= editing.LEAST_ACTIVATION]
        made = {int(row): editing.correction(z[row], logits[row], label, concept) for row in rows}
        by_size = sorted(made, key=lambda row: abs(made[row].change))
        for row in by_size[:: max(1, len(by_size) // _PER_CONCEPT)]:
            if (gained := gains(made[row])) @ weights[labels] > 0:
                tries.append(Suggestion(row, made[row], len(wrong), int(gained.sum())))
    return max(tries, key=lambda tried: (tried.gain, -abs(tried.correction.change)), default=None)


def suggest(
    z: np.ndarray,
    labels: np.ndarray,
    coef: np.ndarray,
    intercept: np.ndarray,
    count: int,
    barred: np.ndarray | None = None,
    class_weight: str = "none",
) -> list[Suggestion]:
    """The best first, and no two with a class in common, so that each can be made with or without the others.

    `barred` (K, M) marks the weights that must stay zero. A correction must also gain with the images weighted by the
    model's `class_weight`, or it would take back what that gave to a rare class.
    """
    logits, weights = z @ coef.T + intercept, rarity.class_weights(labels, class_weight, len(coef))
    barred = np.zeros(coef.shape, dtype=bool) if barred is None else barred
    confusions = Counter(
        pair for pair in zip(labels.tolist(), logits.argmax(axis=1).tolist(), strict=True) if len(set(pair)) > 1
    )
    found = [
        _best(z, labels, logits, *pair, np.flatnonzero(barred[list(pair)].any(axis=0)).tolist(), weights)
        for pair, _ in confusions.most_common(max(_CONFUSIONS, 4 * count))
    ]
    chosen: list[Suggestion] = []
    taken: set[int] = set()
    for suggestion in sorted(filter(None, found), key=lambda suggestion: -suggestion.gain):
        classes = {suggestion.correction.label, suggestion.correction.predicted}
        if suggestion.gain > 0 and len(chosen) < count and not classes & taken:
            chosen.append(suggestion)
            taken |= classes
    return chosen
