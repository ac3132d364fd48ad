"""Whether a new version may become the champion. Nothing here looks at a test image."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.stats import binom

from cbmflow.audit import measures
from cbmflow.audit.findings import counted, quoted
from cbmflow.audit.versions import Features, Version
from cbmflow.data.dataset import Dataset, Item
from cbmflow.params import PromotionParams

_LEAST_RELABELLED = 3
_FALSE_COLLAPSES = 0.01
_ROUNDING = 1e-9


class Check(BaseModel):
    kind: str
    result: Literal["pass", "fail", "hold", "skip"]
    message: str
    against: int | None = None
    images: int | None = None
    lead: measures.Lead | None = None
    """In accuracy, over the version `against`."""


class Ruling(BaseModel):
    outcome: Literal["promoted", "held", "rejected"]
    reason: str
    checks: list[Check]
    champion: int | None
    """At the time."""
    best: int | None
    """The past champion that later versions must also match while this one is champion. None if it is the best."""
    settings: PromotionParams


def judge(
    new: Version, champion: Version | None, best: Version | None, features: Features, params: PromotionParams
) -> Ruling:
    checks = []
    if not champion:
        checks.append(Check(kind="first", result="pass", message="There is no champion to compare it with."))
    elif champion.dataset and champion.dataset.synthetic and new.dataset and not new.dataset.synthetic:
        checks.append(Check(kind="first", result="pass", message="The champion was trained on the sample."))
    else:
        checks += _about_classes(new, champion, params)
        checks += _paired(new, champion, f"the champion (version {champion.number})", "hold", features, params)
        if best:
            checks += _paired(new, best, f"the best past champion (version {best.number})", "skip", features, params)
        checks.append(_findings(new, champion))
    return rule(checks, champion.number if champion else None, params)


def rule(checks: list[Check], champion: int | None, params: PromotionParams) -> Ruling:
    """A hold comes before a failure, since what causes a hold also makes the comparison doubtful."""
    checks = [check for check in checks if check.kind != "review"]  # they may be an earlier ruling's
    if params.review:
        checks.append(Check(kind="review", result="hold", message="promotion.review holds every model."))
    results = {check.result for check in checks}
    telling = [check for check in checks if check.result in ("hold", "fail")]
    telling = telling or [check for check in checks if check.kind in ("first", "restored", "accuracy")]
    # A person who promotes it in spite of a check has accepted the loss, so that rival is no longer the bar.
    waived = {check.against for check in checks if check.result in ("hold", "fail")}
    ahead = [c.against for c in checks if c.lead and c.lead.value < 0 and c.against not in waived]
    return Ruling(
        outcome="held" if "hold" in results else "rejected" if "fail" in results else "promoted",
        reason=" ".join(check.message for check in telling),
        checks=checks,
        champion=champion,
        best=ahead[-1] if ahead else None,  # the best past champion is checked last
        settings=params,
    )


def _labels(dataset: Dataset) -> dict[str, set[str]]:
    labels = defaultdict(set)
    for item in dataset.images:
        if item.split != "test":
            labels[item.sha256].add(item.label)
    return labels


def comparable(old: Dataset, new: Dataset) -> list[Item]:
    """The images that both have in validation under one and the same label, and that neither trained on a copy of."""
    trained = [item for dataset in (old, new) for item in dataset.images if item.split == "train"]
    seen = {item.sha256 for item in trained} | {item.group for item in trained}
    before, after = _labels(old), _labels(new)
    held_out = {item.sha256 for item in old.split("val") if item.group not in seen} - seen
    return [
        item
        for item in {item.sha256: item for item in new.split("val")}.values()
        if item.sha256 in held_out and item.group not in seen
        if before[item.sha256] == after[item.sha256] == {item.label}
    ]


def _about_classes(new: Version, champion: Version, params: PromotionParams) -> Iterator[Check]:
    if vanished := sorted(set(champion.classes) - set(new.classes)):
        yield Check(kind="vanished_class", result="hold", message=f"The data no longer has {quoted(vanished)}.")
    if not champion.dataset or not new.dataset:
        return
    before, after = _labels(champion.dataset), _labels(new.dataset)
    shared = [(label, after[sha256]) for sha256 in before.keys() & after.keys() for label in before[sha256]]
    sizes, moved = Counter(label for label, _ in shared), Counter(label for label, now in shared if label not in now)
    heavy = sorted(
        k for k, count in moved.items() if count >= _LEAST_RELABELLED and count > params.relabelled * sizes[k]
    )
    message = (
        f"The label changed on {moved.total()} of the {len(shared)} training and validation images in both versions"
    )
    if heavy:
        message += (
            f", including {sum(moved[k] for k in heavy)} of the {sum(sizes[k] for k in heavy)} of {quoted(heavy)}"
        )
    yield Check(kind="relabelling", result="hold" if heavy else "pass", message=f"{message}.")


def _paired(
    new: Version, old: Version, name: str, if_few: Literal["hold", "skip"], features: Features, params: PromotionParams
) -> Iterator[Check]:
    def check(kind: str, result: str, message: str, **figures: object) -> Check:
        return Check.model_validate(dict(kind=kind, result=result, message=message, against=old.number, **figures))

    if not old.dataset or not new.dataset:
        yield check("comparable", if_few, f"DVC's cache lacks the data of {name}, so the two cannot be compared.")
        return
    items = comparable(old.dataset, new.dataset.without_held_out(old.spent | new.spent))
    shared = set(old.classes) & set(new.classes)
    if len(items) < params.min_images:
        few = counted(len(items), "validation image is", "validation images are")
        yield check(
            "comparable", if_few, f"Only {few} shared with {name}; promotion.min_images is {params.min_images}."
        )
        return
    if unmatched := sorted(shared - {item.label for item in items}):
        yield check("comparable", if_few, f"No validation image of {quoted(unmatched)} is shared with {name}.")

    def right(version: Version, among: set[str] | None = None) -> np.ndarray:
        answers = version.answers(items, features, among)
        return np.array([answers[item.sha256] == item.label for item in items])

    ours, theirs = right(new), right(old)
    lead, result = measures.lead(ours, theirs), "pass"
    message = f"On {len(items)} validation images it scores {ours.mean():.1%}, and {name} {theirs.mean():.1%}"
    if lead.value < -params.margin - _ROUNDING:
        result, message = "fail", f"{message}: worse by more than the margin of {params.margin:.1%}"
        added = sorted(set(new.classes) - shared)
        if added and measures.lead(right(new, shared), theirs).value >= -params.margin - _ROUNDING:
            result, message = "hold", f"{message}, but only as it now also answers {quoted(added)}"
    yield check("accuracy", result, f"{message}.", images=len(items), lead=lead)

    labels = np.array([item.label for item in items])
    if fallen := collapsed(labels, ours, theirs, params.class_drop):
        rows = labels == fallen[0]
        message = (
            f"It collapses on {quoted(fallen)}: of {rows.sum()} validation images of '{fallen[0]}' it gets "
            f"{ours[rows].sum()} right, and {name} {theirs[rows].sum()}."
        )
        yield check("collapse", "fail", message)
    else:
        yield check("collapse", "pass", f"No class collapses beside {name}.")


def collapsed(labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray, drop: float) -> Sequence[str]:
    """The classes that lose more than the share `drop` of their right answers, and more than chance would take.

    Any retraining flips some answers. Chance is the rate at which it does so in the other classes.
    """
    classes, place = np.unique(labels, return_inverse=True)
    had, has, lost = (np.bincount(place, weights) for weights in (theirs, ours, theirs & ~ours))
    usual = (lost.sum() - lost + 0.5) / (had.sum() - had + 1)
    surprise = binom.sf(lost - 1, had, usual)
    fallen = (had - has > drop * had + _ROUNDING) & (surprise < _FALSE_COLLAPSES / len(classes))
    return [str(classes[k]) for k in np.argsort(surprise, kind="stable") if fallen[k]]


def _findings(new: Version, champion: Version) -> Check:
    if not (fresh := sorted(new.critical.keys() - champion.critical.keys())):
        return Check(
            kind="findings", result="pass", message="Training and validation data have no new critical finding."
        )
    labels = sorted({label for label, _ in fresh})
    message = f"The audit found a new critical shortcut in {quoted(labels)}: {new.critical[fresh[0]]}."
    return Check(kind="findings", result="fail", message=message)
