"""Weak groups that no column names: clusters of look-alike images in which the validation errors gather."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.measures import Accuracy
from cbmflow.data.dataset import Item
from cbmflow.matrices import UnitRows
from cbmflow.method.axes import Axes
from cbmflow.prose import quoted

_LEAST_IMAGES = 40
_MOST_IMAGES = 5000
_IMAGES_A_CLUSTER = 12
_MOST_CLUSTERS = 48
_AXES = 32
_BEHIND = 0.2
_LEAD = 0.05
_FALSE_ALARM = 0.01
_TYPICAL = 0.75
"""A concept describes a group whose mean is this many standard deviations above its classes' means."""
_SHOWN = 6


@dataclass(frozen=True)
class WeakGroup:
    accuracy: Accuracy
    """On its validation and test images."""
    expected: float
    """For the same mix of classes."""
    concepts: list[str]
    classes: list[str]
    examples: list[Item]
    """Errors, the most typical first."""


def weak_clusters(
    features: np.ndarray, labels: np.ndarray, right: np.ndarray, is_val: np.ndarray, seed: int
) -> list[tuple[np.ndarray, float]]:
    """The rows of each, most typical first, and the accuracy to expect of them.

    The validation rows propose a cluster, and the test rows must bear it out, as some cluster is always the worst.
    """
    places = UnitRows(Axes.of(features[is_val], _AXES, whitening=0.5).places(features))[:]
    expected = (np.bincount(labels, right) / np.bincount(labels).clip(min=1))[labels]
    finest = min(_MOST_CLUSTERS, len(np.unique(places[is_val], axis=0)) // _IMAGES_A_CLUSTER)

    def chance(rows: np.ndarray) -> float:
        """Of so few right answers. 1, if they are not far behind."""
        is_behind = len(rows) and right[rows].mean() < expected[rows].mean() - _BEHIND
        return float(binom.cdf(right[rows].sum(), len(rows), expected[rows].mean())) if is_behind else 1

    proposed = []
    for count in {finest, finest // 2} - {0, 1}:
        with threadpool_limits(1):
            clusters = KMeans(count, n_init=3, random_state=seed).fit(places[is_val])
        cluster_of = clusters.predict(places)
        for k, centre in enumerate(clusters.cluster_centers_):
            rows = np.flatnonzero(cluster_of == k)
            if chance(rows[is_val[rows]]) < _LEAD:
                proposed.append(rows[np.argsort(-places[rows] @ centre, kind="stable")])
    found, taken = [], np.zeros(len(labels), bool)
    for rows in sorted(proposed, key=chance):
        if chance(rows[~is_val[rows]]) < _FALSE_ALARM and taken[rows].mean() < 0.5:
            found.append((rows, float(expected[rows].mean())))
            taken[rows] = True
    return found


class GroupCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        result, model = CheckResult(data={"weak_groups": (groups := list[WeakGroup]())}), evidence.model.bottleneck
        val = evidence.dataset.split("val")[:_MOST_IMAGES]
        if evidence.new or len(val) < _LEAST_IMAGES:
            return result
        items = list({item.group: item for item in val + evidence.test[:_MOST_IMAGES]}.values())
        features, labels = evidence.embeddings(evidence.backbone, items)[:], evidence.numbers(items)
        right, units = model.logits(features).argmax(axis=1) == labels, evidence.dataset.units(items)
        z, is_val = model.transform(features), np.array([item.split == "val" for item in items])
        for k in np.unique(labels):
            z[labels == k] -= z[labels == k].mean(axis=0)
        holds = np.isin(model.evidence, ["confirmed", "supported"])
        for rows, expected in weak_clusters(features, labels, right, is_val, evidence.seed):
            above = z[rows].mean(axis=0) * holds
            concepts = [model.concepts[j] for j in np.argsort(-above)[:3] if above[j] >= _TYPICAL]
            wrong = [items[row] for row in rows[~right[rows]]]
            classes, score = sorted({item.label for item in wrong}), measures.accuracy(right[rows], units[rows])
            groups.append(WeakGroup(score, expected, concepts, classes, wrong[:_SHOWN]))
        if groups:
            worst = groups[0]
            like = f"show {quoted(worst.concepts)}" if worst.concepts else f"look like {worst.examples[0].path}"
            result.report(
                "weak_group",
                "warning",
                f"The model does far worse on images that {like}. It gets {worst.accuracy.right} of "
                f"{worst.accuracy.images} right, where {worst.expected:.0%} is usual for their classes.",
                "Look at their pictures and labels, and add more images like them.",
                worst.classes,
            )
        return result
