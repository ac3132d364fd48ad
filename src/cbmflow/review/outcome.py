"""A retrained version beside the one that it was made from."""

from typing import Any

import numpy as np

from cbmflow.method.standing import shown_as
from cbmflow.review.session import Session
from cbmflow.stores.mlflow.registry import Registry


def _rules(session: Session) -> dict[str, list[dict[str, Any]]]:
    model = session.version.bottleneck
    return {
        label: [
            {"concept": shown_as(model.concepts[j], model.evidence[j]), "weight": float(row[j])}
            for j in np.argsort(-row, kind="stable")
            if row[j]
        ]
        for label, row in zip(model.classes, model.head()[0], strict=True)
    }


def _side(session: Session, names: list[str], registry: Registry) -> dict[str, Any]:
    standings = {fate.concept: fate.evidence if fate.kept else "dropped" for fate in session.version.folder.fates}
    return {
        "version": session.version.number,
        "metrics": registry.metrics(session.version.number),
        "rules": _rules(session),
        "concepts": {name: {"standing": standings.get(name), "truth": session.truth_so_far(name)} for name in names},
    }


def side_by_side(before: Session, after: Session, registry: Registry) -> dict[str, Any]:
    names = [fate.concept for fate in after.version.folder.fates if fate.truth]
    return {"before": _side(before, names, registry), "after": _side(after, names, registry)}
