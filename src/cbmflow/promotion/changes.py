"""What differs between two versions: in their data, settings, concepts, rules and answers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmflow.audit import measures
from cbmflow.audit.checks import drift
from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import Lead
from cbmflow.concepts.patterns import is_pattern
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.updates import KINDS, Update, updates
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import Params
from cbmflow.promotion.model_version import UNRELATED, Features, ModelVersion

_DRIFT_IMAGES = 2000
_LEAST_A_CLASS = 20
_NOTABLE = 0.25


@dataclass(frozen=True)
class Names:
    added: list[str]
    removed: list[str]


@dataclass(frozen=True)
class Difference:
    name: str
    before: Any
    after: Any


@dataclass(frozen=True)
class RuleChange:
    label: str
    terms: list[Difference]
    """The weights that came, went, or changed by a quarter or more; the largest change first."""


@dataclass(frozen=True)
class ChangedAnswer:
    image: Item
    before: str
    after: str
    effect: str
    """fixed, broken, or still wrong."""


@dataclass(frozen=True)
class Changes:
    """docs/json.md says what each part is."""

    before: int | None
    after: int | None
    images: dict[str, int] | None
    updates: list[Update]
    classes: Names
    class_sizes: list[Difference]
    settings: list[Difference]
    concepts: Names
    rules: list[RuleChange]
    compared: int
    flipped: dict[str, int]
    flips: list[ChangedAnswer]
    lead: Lead | None
    drift_images: int
    drift: list[drift.Shift]
    findings: list[Finding]
    unsupported: list[str]


def compare(
    old: ModelVersion,
    new: ModelVersion,
    features: Features,
    listed: int | None = None,
    splits: Sequence[str] = ("val", "test"),
) -> Changes:
    """`listed` bounds the lists of flips and of each kind of update. The counts are of all."""
    found, sizes, compared, lead, arrived = None, [], 0, None, 0
    flips: list[ChangedAnswer] = []
    shifts: list[drift.Shift] = []
    if old.dataset and new.dataset:
        found = list(updates(old.dataset, new.dataset))
        before, after = (Counter(item.label for item in dataset.images) for dataset in (old.dataset, new.dataset))
        sizes = [Difference(k, before[k], after[k]) for k in sorted(before | after) if before[k] != after[k]]
        unspent = new.dataset.without_held_out(old.spent | new.spent)
        compared, flips, lead = _flips(old, new, unspent, _held_out(old.dataset, unspent, splits), features)
        arrived, shifts = new_image_drift(old, old.dataset, new.dataset, features)
    earlier = Params().flat() | dict(old.params)  # a setting that did not yet exist had its default
    evidence = dict(
        zip(
            old.bottleneck.concepts + new.bottleneck.concepts,
            old.bottleneck.evidence + new.bottleneck.evidence,
            strict=True,
        )
    )
    by_kind = {kind: [update for update in found or [] if update.kind == kind] for kind in KINDS}
    return Changes(
        before=old.number,
        after=new.number,
        images=None if found is None else {kind: len(some) for kind, some in by_kind.items()},
        updates=[update for some in by_kind.values() for update in some[:listed]],
        classes=_names(old.classes, new.classes),
        class_sizes=sizes,
        settings=[
            Difference(key, earlier[key], value)
            for key, value in new.params.items()
            if earlier.get(key, value) != value and key.partition(".")[0] not in UNRELATED
        ],
        concepts=_names(*([name for name in v.bottleneck.concepts if not is_pattern(name)] for v in (old, new))),
        rules=sorted(_rules(old.bottleneck, new.bottleneck), key=lambda rule: -sum(map(_size, rule.terms))),
        compared=compared,
        flipped={effect: sum(flip.effect == effect for flip in flips) for effect in ("broken", "fixed", "still wrong")},
        flips=flips[:listed],
        lead=lead,
        drift_images=arrived,
        drift=shifts,
        findings=list(drift.update_findings(shifts, old.number)),
        unsupported=[name for name, standing in evidence.items() if standing == "unsupported"],
    )


def _names(before: list[str], after: list[str]) -> Names:
    return Names(sorted(set(after) - set(before)), sorted(set(before) - set(after)))


def _size(term: Difference) -> float:
    return abs(term.after - term.before)


def _weights(model: Bottleneck) -> dict[str, dict[str, float]]:
    return {
        label: {model.concepts[j]: float(row[j]) for j in np.flatnonzero(row)}
        for label, row in zip(model.classes, model.coef, strict=True)
    }


def _rules(old: Bottleneck, new: Bottleneck) -> Iterator[RuleChange]:
    before, after = _weights(old), _weights(new)
    for label in sorted(before.keys() & after.keys()):
        was, now = before[label], after[label]
        terms = [Difference(concept, was.get(concept, 0.0), now.get(concept, 0.0)) for concept in sorted(was | now)]
        if terms := [term for term in terms if _size(term) >= _NOTABLE * abs(term.before)]:
            yield RuleChange(label, sorted(terms, key=_size, reverse=True))


def _held_out(old: Dataset, new: Dataset, splits: Sequence[str]) -> list[Item]:
    """Those that both have, under the same label. A wrong new label would favour the model that learned it."""
    trained = {item.sha256 for dataset in (old, new) for item in dataset.images if item.split == "train"}
    before = {(item.sha256, item.label) for item in old.images if item.sha256 not in trained}
    return [item for split in splits for item in new.split(split) if (item.sha256, item.label) in before]


def _flips(
    old: ModelVersion, new: ModelVersion, dataset: Dataset, items: list[Item], features: Features
) -> tuple[int, list[ChangedAnswer], Lead | None]:
    before, after = old.answers(items, features), new.answers(items, features)
    items = [item for item in items if item.sha256 in before and item.sha256 in after]
    if not items:
        return 0, [], None
    flips = [
        ChangedAnswer(
            item, was, now, "fixed" if now == item.label else "broken" if was == item.label else "still wrong"
        )
        for item in items
        if (was := before[item.sha256]) != (now := after[item.sha256])
    ]
    ours, theirs = (np.array([answers[item.sha256] == item.label for item in items]) for answers in (after, before))
    return len(items), sorted(flips, key=lambda flip: flip.effect), measures.lead(ours, theirs, dataset.units(items))


def new_image_drift(
    old: ModelVersion, before: Dataset, after: Dataset, features: Features
) -> tuple[int, list[drift.Shift]]:
    """New pictures of the old classes, beside the same mix of classes in the old training split."""
    had, classes = {item.sha256 for item in before.images}, set(old.classes)
    labels = {item.sha256: item.label for item in after.images if item.sha256 not in had and item.label in classes}
    blocks = list(features(old.backbone, sorted(labels)[:_DRIFT_IMAGES]))
    mix = Counter(labels[sha256] for hashes, _ in blocks for sha256 in hashes)
    if mix.total() < drift.LEAST_IMAGES:
        return 0, []
    trained = defaultdict(list)
    for item in before.split("train"):
        trained[item.label].append(item.sha256)
    sample = {
        h: k
        for k, count in mix.items()
        for h in trained[k][: max(_LEAST_A_CLASS, 2 * _DRIFT_IMAGES * count // mix.total())]
    }
    activations = defaultdict(list)
    for hashes, rows in features(old.backbone, list(sample)):
        for sha256, z in zip(hashes, old.bottleneck.transform(rows), strict=True):
            activations[sample[sha256]].append(z)
    if activations.keys() != mix.keys():
        return 0, []
    shares = {label: count / mix.total() for label, count in mix.items()}
    usual = sum(share * np.mean(activations[label], axis=0) for label, share in shares.items())
    effective = 1 / sum(share**2 / len(activations[label]) for label, share in shares.items())
    return mix.total(), drift.shifts(old.bottleneck, np.concatenate([rows for _, rows in blocks]), effective, usual)
