"""The evidence that the gate weighs: two versions on the same validation images, and the labels that were added."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from cbmflow.audit import measures
from cbmflow.audit.measures import Lead
from cbmflow.data.dataset import Dataset, Item
from cbmflow.promotion.model_version import Features, ModelVersion

ROUNDING = 1e-9
_FALSE_ALARMS = 0.01
_ADDED_IMAGES = 2000
_FAR_LESS_OFTEN = 0.15


@dataclass(frozen=True)
class LossRise:
    """How much higher one model's log loss is than another's, with a 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    labels: np.ndarray
    units: np.ndarray
    new_right: np.ndarray
    old_right: np.ndarray
    lead: Lead
    lead_among_shared: Lead
    """If the new version may answer only with the classes that both have."""
    loss: LossRise
    """Among the classes that both have."""


@dataclass(frozen=True)
class AddedLabels:
    """How often the old version, which has not seen them, gives the added images their labels."""

    images: int
    agreed: int
    doubtful: list[str]
    """The classes in which it does so far less often than on its validation images."""


def labels_by_content(dataset: Dataset) -> dict[str, frozenset[str]]:
    """Of the training and validation images."""
    labels, alone = dict[str, frozenset[str]](), {label: frozenset([label]) for label in dataset.classes}
    for item in dataset.images:
        if item.split != "test":
            own = alone[item.label]  # shared, as a set for each image would take more than the images
            labels[item.sha256] = labels[item.sha256] | own if item.sha256 in labels else own
    return labels


def comparable(old: Dataset, new: Dataset) -> list[Item]:
    """The images that both have in validation under one and the same label, and that neither trained on a copy of."""
    trained = [item for dataset in (old, new) for item in dataset.images if item.split == "train"]
    seen = {item.sha256 for item in trained} | {item.group for item in trained}
    before, after = labels_by_content(old), labels_by_content(new)
    held_out = {item.sha256 for item in old.split("val") if item.group not in seen} - seen
    return [
        item
        for item in {item.sha256: item for item in new.split("val")}.values()
        if item.sha256 in held_out and item.group not in seen
        if before[item.sha256] == after[item.sha256] == {item.label}
    ]


def compare(
    new: ModelVersion, old: ModelVersion, items: Sequence[Item], units: np.ndarray, features: Features
) -> Comparison:
    labels, shared = np.array([item.label for item in items]), sorted(set(old.classes) & set(new.classes))
    truth = np.searchsorted(shared, labels)

    def scored(version: ModelVersion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each image: whether it is right, whether it is among the shared classes, and its log loss."""
        by_hash = dict(version.logits(items, features))
        logits = np.array([by_hash[item.sha256] for item in items], dtype=float)
        among_shared = scipy.special.log_softmax(logits[:, [version.classes.index(label) for label in shared]], axis=1)
        right = np.array(version.classes)[logits.argmax(axis=1)] == labels
        return right, among_shared.argmax(axis=1) == truth, -among_shared[np.arange(len(items)), truth]

    new_right, new_right_among_shared, new_loss = scored(new)
    old_right, _, old_loss = scored(old)
    return Comparison(
        labels=labels,
        units=units,
        new_right=new_right,
        old_right=old_right,
        lead=measures.lead(new_right, old_right, units),
        lead_among_shared=measures.lead(new_right_among_shared, old_right, units),
        loss=loss_rise(new_loss - old_loss, units),
    )


def loss_rise(differences: np.ndarray, units: np.ndarray) -> LossRise:
    """Student's interval, with the variance from a jackknife that leaves out one unit at a time."""
    _, unit, sizes = np.unique(units, return_inverse=True, return_counts=True)
    mean, count = float(differences.mean()), len(sizes)
    if count < 2:
        return LossRise(mean, -np.inf, np.inf)
    without = (differences.sum() - np.bincount(unit, differences)) / (len(differences) - sizes)
    reach = float(scipy.stats.t.ppf(0.975, count - 1) * np.sqrt((count - 1) * without.var()))
    return LossRise(mean, mean - reach, mean + reach)


def added_labels(
    old: ModelVersion, before: Dataset, after: Dataset, compared: Comparison, features: Features
) -> AddedLabels | None:
    """Each class is set beside its own validation images, so that more images of a hard class raise no doubt."""
    had, classes = {item.sha256 for item in before.images}, np.unique(compared.labels).tolist()
    added = [item for item in after.images if item.split != "test" and item.sha256 not in had and item.label in classes]
    added = sorted(added, key=lambda item: item.sha256)[:_ADDED_IMAGES]
    answers = old.answers(added, features) if added else {}
    if not (added := [item for item in added if item.sha256 in answers]):
        return None
    place, usual_place = np.searchsorted(classes, [i.label for i in added]), np.searchsorted(classes, compared.labels)
    agrees = [answers[item.sha256] == item.label for item in added]
    sizes, agreed = (np.bincount(place, weights, len(classes)) for weights in (None, agrees))
    usual_sizes, usual = (np.bincount(usual_place, weights) for weights in (None, compared.old_right))

    shortfall = sizes * usual / usual_sizes - agreed
    doubtful = shortfall > _FAR_LESS_OFTEN * sizes
    # All classes together by Mantel and Haenszel's test, or failing that each by Fisher's.
    total, right = sizes + usual_sizes, agreed + usual
    variance = sizes * usual_sizes * right * (total - right) / (total**2 * np.maximum(total - 1, 1))
    by_chance = scipy.stats.norm.isf(_FALSE_ALARMS) * np.sqrt(variance.sum())
    surely_short = (sizes * right / total - agreed).sum() - 0.5 > by_chance
    if not (surely_short and shortfall.sum() > _FAR_LESS_OFTEN * len(added)):
        doubtful &= scipy.stats.hypergeom.cdf(agreed, total, right, sizes) < _FALSE_ALARMS / len(classes)
    worst_first = np.argsort(-shortfall, kind="stable")
    return AddedLabels(len(added), sum(agrees), [classes[k] for k in worst_first if doubtful[k]])


def collapsed(
    labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray, drop: float, units: np.ndarray | None = None
) -> Sequence[str]:
    """The classes that lose more than the share `drop` of their right answers, and more than chance would take.

    Any retraining flips some answers. Chance is the rate at which it does so in the other classes. With `units`, images
    that flip together count for less.
    """
    classes, place = np.unique(labels, return_inverse=True)
    had, has, lost = (np.bincount(place, weights) for weights in (theirs, ours, theirs & ~ours))
    effect = measures.design_effect((theirs & ~ours).astype(int), units)
    usual = (lost.sum() - lost + 0.5 * effect) / (had.sum() - had + effect)
    surprise = scipy.stats.binom.sf(np.ceil(lost / effect) - 1, np.ceil(had / effect), usual)
    fallen = (had - has > drop * had + ROUNDING) & (surprise < _FALSE_ALARMS / len(classes))
    return [str(classes[k]) for k in np.argsort(surprise, kind="stable") if fallen[k]]
