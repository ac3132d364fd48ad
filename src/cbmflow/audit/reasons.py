"""Why one class beat another, and what would change that, in figures that stay true as they are printed."""

import math
from typing import Any

import numpy as np

from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.flips import Flip

_HARDLY = 0.25
"""An activation under this is hardly there."""
_MOST_DECIMALS = 8
_LEAST_SPREAD = 0.1
_UNUSUAL = 2
_MOST_UNUSUAL = 5


def against(model: Bottleneck, z: np.ndarray, other: str) -> dict[str, Any]:
    """The answer's lead over the class `other`, which is `bias` plus the `lead` of each term.

    `missed` lists the concepts that would have spoken for that class, but were hardly there.
    """
    (coef, intercept), counted, loser = model.head(), model.counted(z), model.classes.index(other)
    winner = int((coef @ counted + intercept).argmax())
    leads = (coef[winner] - coef[loser]) * counted
    order = np.argsort(-abs(leads), kind="stable")[: np.count_nonzero(leads)]
    wanted = np.argsort(-coef[loser], kind="stable")
    return {
        "label": other,
        "lead": float(leads.sum() + intercept[winner] - intercept[loser]),
        "bias": float(intercept[winner] - intercept[loser]),
        "terms": [{"concept": model.concepts[j], "activation": float(z[j]), "lead": float(leads[j])} for j in order],
        "missed": [model.concepts[j] for j in wanted if coef[loser, j] > max(coef[winner, j], 0) and z[j] < _HARDLY],
    }


def unusual(model: Bottleneck, z: np.ndarray, nearest: str) -> list[dict[str, Any]]:
    """The concepts in which an image lies furthest from its nearest class, by the spread within classes."""
    assert model.familiarity
    usual = model.familiarity.class_means[model.classes.index(nearest)]
    away = (z - usual) / model.familiarity.spreads.clip(min=_LEAST_SPREAD)
    return [
        {
            "concept": model.concepts[j],
            "activation": float(z[j]),
            "usual": float(usual[j]),
            "evidence": model.evidence[j],
        }
        for j in np.argsort(-abs(away), kind="stable")[:_MOST_UNUSUAL]
        if abs(away[j]) >= _UNUSUAL
    ]


def printed_value(model: Bottleneck, z: np.ndarray, flip: Flip) -> str:
    """Where a flip of one concept ends. It is rounded onward, to as few decimals as still give the flip's class."""
    (change,), (coef, intercept), moved = flip.changes, model.head(), z.copy()
    onward, place = math.ceil if change.after > change.before else math.floor, model.concepts.index(change.concept)
    for decimals in range(2, _MOST_DECIMALS + 1):
        moved[place] = onward(change.after * 10**decimals) / 10**decimals
        if model.classes[(coef @ model.counted(moved) + intercept).argmax()] == flip.label:
            break
    return f"{moved[place]:+z.{decimals}f}"
