"""Shortcuts: nuisances that single out one class, and whether the model falls for them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import hypergeom, mannwhitneyu

from cbmflow.audit import nuisances
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding, Severity
from cbmflow.audit.measures import log_odds
from cbmflow.audit.nuisances import Look
from cbmflow.data.dataset import Item
from cbmflow.data.decode import decode
from cbmflow.prose import quoted

LEAST_IMAGES = 20
"""Of a class. Fewer cannot show a pattern."""
WATERMARK_TEXTS = ("a photo with a watermark", "a photo")
_DECODED_SIDE = 336
_LEAST_WATCHED = 10
_IMAGES_IN_ALL = 4000
_IMAGES_A_CLASS = (40, 100)
_COMPARED = 200
_TRIED = 32
_SHOWN = 6
_FALSE_ALARM = 0.002
"""For each kind, over all classes."""
_LEAST_EXCESS = 0.25
_MATCH = 0.25
_LEAST_WATERMARK = 0.045
_LEAST_CAST = 24
_CAST_AUC = 0.72
_IN_CORNERS = 0.33
_FLIPPED = 0.1
_BLIND_BELOW = 1.0
"""A rise in log-odds."""
_BANNED_AS = {"watermark": "watermark", "mark": "logo", "border": "border", "cast": "'colour cast'"}
_MAYBE_NATURAL = ("cast", "mark")
"""A colour, or a pattern that is no watermark, may be what the class really looks like."""
_HUES = ("red", "yellow", "green", "cyan", "blue", "magenta")
_HUE_AXES = np.array([(2, -1, -1), (1, 1, -2), (-1, 2, -1), (-2, 1, 1), (-1, -1, 2), (1, -2, 1)])

Plant = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class Reliance:
    """What happens when the nuisance is copied onto images of other classes."""

    images: int
    flipped: int
    """How many the model then gives to the class."""
    raised: float
    """The mean rise in the class's log-odds."""


@dataclass(frozen=True)
class Shortcut:
    label: str
    kind: str
    """watermark, mark (one that CLIP does not take for a watermark), border or cast."""
    what: str
    share: float
    others: float
    """The share of the other classes' images that have it."""
    images: int
    examples: list[Item]
    reliance: Reliance | None
    severity: Severity
    erased: bool = False
    """Whether an edit has made the model blind to it, and the test of reliance bears that out."""


@dataclass(frozen=True)
class ShortcutSearch:
    found: list[Shortcut]
    unchecked: list[str]
    """The classes with too few images."""
    unwatched: list[str]
    """Further ones, of which the teacher has seen too few to look for a watermark that moves."""


@dataclass(frozen=True)
class Nuisance:
    label: str
    kind: str
    what: str
    carriers: list[Item]
    images: int
    others: float
    plant: Plant | None

    @property
    def share(self) -> float:
        return len(self.carriers) / self.images


def _nuisance(
    kind: str, what: str, items: Sequence[Item], has: np.ndarray, others: np.ndarray, plant: Plant | None, tests: int
) -> Nuisance | None:
    """A nuisance, if clearly more of one class's `items` have a nuisance than of the `others`."""
    if not len(others) or has.mean() - others.mean() < _LEAST_EXCESS:
        return None
    if hypergeom.sf(has.sum() - 1, len(has) + len(others), has.sum() + others.sum(), len(has)) > _FALSE_ALARM / tests:
        return None
    carriers = [items[i] for i in np.flatnonzero(has).tolist()]
    return Nuisance(items[0].label, kind, what, carriers, len(items), float(others.mean()), plant)


def _watermarks(classes: Mapping[str, list[Item]], scores: Mapping[str, float]) -> Iterator[Nuisance | None]:
    """An image counts as marked if CLIP sees more of a watermark in it than in 95% of the other classes' images, and
    clearly more than in their median: what a class shows also moves the score a little.
    """
    seen = [item for items in classes.values() for item in items if item.sha256 in scores]
    values, labels = np.array([scores[item.sha256] for item in seen]), np.array([item.label for item in seen])
    for label in classes:
        own = np.flatnonzero(labels == label)
        if _LEAST_WATCHED <= len(own) <= len(seen) - _LEAST_WATCHED:
            own, rest = own[np.argsort(-values[own])], np.delete(values, own)
            usual = max(np.quantile(rest, 0.95), np.median(rest) + _LEAST_WATERMARK)
            ranked = [seen[i] for i in own]
            yield _nuisance("watermark", "a watermark", ranked, values[own] > usual, rest > usual, None, len(classes))


def _cast(items: list[Item], own: np.ndarray, rest: np.ndarray, tests: int) -> Nuisance | None:
    """`own` and `rest` are the levels of images, (n, 2, 2, 3)."""
    own, rest = nuisances.tints(own), nuisances.tints(rest)
    typical, usual = np.median(own, axis=0), np.median(rest, axis=0)
    shift, in_corners = typical - usual
    # Beside a class that has a cast, the others differ too, but by being nearer to grey.
    strength = np.ptp(shift, axis=1) * (np.ptp(typical[0], axis=1) > np.ptp(usual[0], axis=1))
    point = int(strength.argmax())
    # A cast reaches the corners, and a coloured object seldom does.
    reaches = in_corners[point] @ shift[point] >= _IN_CORNERS * shift[point] @ shift[point]
    along, along_rest = ((tints[:, 0] * shift).sum(axis=(1, 2)) for tints in (own, rest))
    apart = mannwhitneyu(along, along_rest).statistic >= _CAST_AUC * len(own) * len(rest)
    if strength[point] < _LEAST_CAST or not reaches or not apart:
        return None
    halfway, order = (np.median(along) + np.median(along_rest)) / 2, np.argsort(-along)
    what = f"a {_HUES[int((_HUE_AXES @ shift[point]).argmax())]} colour cast"
    plant = partial(nuisances.with_cast, shift=shift)
    return _nuisance(
        "cast", what, [items[i] for i in order], along[order] > halfway, along_rest > halfway, plant, tests
    )


def _in_pixels(
    samples: Mapping[str, list[Item]], open_image: Callable[[Item], Image.Image]
) -> Iterator[Nuisance | None]:
    """One class's pixels are in memory at a time, beside a few of each class to compare marks with."""
    borders, levels, donors, marks = {}, {}, {}, {}
    compared: list[tuple[str, Look]] = []
    with ThreadPoolExecutor(4) as pool:
        for number, (label, items) in enumerate(samples.items()):
            looks = list(pool.map(lambda item: nuisances.look_at(open_image(item)), items))
            borders[label] = np.array([look.has_border for look in looks])
            levels[label] = np.array([look.levels for look in looks])
            compared += [(label, look) for look in looks[: _COMPARED * (number + 1) // len(samples) - len(compared)]]
            if borders[label].mean() >= _LEAST_EXCESS:
                framed = sorted((look for look in looks if look.has_border), key=lambda look: sum(look.border))
                donors[label] = framed[len(framed) // 2]
            marks[label] = nuisances.shared_mark(looks)

    for label, items in samples.items():
        if len(items) < LEAST_IMAGES:
            continue
        rest = [other for other in samples if other != label]
        border = None
        if label in donors:
            others = np.concatenate([borders[other] for other in rest])
            plant = partial(nuisances.with_border, donor=donors[label])
            yield (border := _nuisance("border", "a border", items, borders[label], others, plant, len(samples)))
        if (shared := marks[label]) and not border:  # a border's edge is a mark too
            mark, matches = shared
            others = np.array([mark.match(look) > _MATCH for other, look in compared if other != label])
            yield _nuisance(
                "mark", "the same mark in the same place", items, matches > _MATCH, others, mark.on, len(samples)
            )
        yield _cast(items, levels[label], np.concatenate([levels[other] for other in rest]), len(samples))


def _by_class(items: Sequence[Item]) -> dict[str, list[Item]]:
    by_class: dict[str, list[Item]] = defaultdict(list)
    for item in {item.group: item for item in items}.values():  # copies of one picture share all their detail
        by_class[item.label].append(item)
    return by_class


def find_nuisances(
    items: Sequence[Item], open_image: Callable[[Item], Image.Image], watermark_scores: Mapping[str, float]
) -> list[Nuisance]:
    """The nuisances that single out a class, whatever any model makes of them.

    `items` are in random order. `watermark_scores` is by content hash, and need not cover them all.
    """
    by_class = _by_class(items)
    if len(by_class) < 2 or max(map(len, by_class.values())) < LEAST_IMAGES:
        return []
    size = int(np.clip(_IMAGES_IN_ALL // len(by_class), *_IMAGES_A_CLASS))
    samples = {label: members[:size] for label, members in by_class.items()}
    found = {(nuisance.label, nuisance.kind): nuisance for nuisance in _in_pixels(samples, open_image) if nuisance}
    for seen in filter(None, _watermarks(by_class, watermark_scores)):
        border, mark = found.get((seen.label, "border")), found.pop((seen.label, "mark"), None)
        if mark:
            fuller = max(seen, mark, key=lambda nuisance: nuisance.share)
            found[seen.label, "watermark"] = replace(fuller, kind=seen.kind, what=seen.what, plant=mark.plant)
        elif not border or seen.share > border.share:  # CLIP takes some borders for watermarks
            found[seen.label, "watermark"] = seen
    return list(found.values())


def reliance(before: np.ndarray, after: np.ndarray, k: int) -> Reliance:
    """From the logits of other classes' images, without the nuisance of class `k` and with it."""
    flipped = int(((after.argmax(axis=1) == k) & (before.argmax(axis=1) != k)).sum())
    return Reliance(len(before), flipped, float((log_odds(after, k) - log_odds(before, k)).mean()))


def find_shortcuts(
    items: Sequence[Item],
    open_image: Callable[[Item], Image.Image],
    watermark_scores: Mapping[str, float],
    classes: Sequence[str],
    logits: Callable[[list[Image.Image]], np.ndarray],
    new: bool,
    erased: Collection[tuple[str, str]] = (),
) -> ShortcutSearch:
    """`items` trained the model unless they are `new`. `erased` are the classes and kinds that an edit has treated."""
    by_class = _by_class(items)
    unchecked = [label for label in classes if len(by_class.get(label, [])) < LEAST_IMAGES or len(by_class) < 2]

    def judged(nuisance: Nuisance) -> Shortcut:
        tried = None
        if nuisance.plant:
            plain = [open_image(item) for item in [item for item in items if item.label != nuisance.label][:_TRIED]]
            tried = reliance(logits(plain), logits(list(map(nuisance.plant, plain))), classes.index(nuisance.label))
        relied_on = bool(tried and tried.flipped >= _FLIPPED * tried.images)
        blind = bool(
            tried and not relied_on and tried.raised < _BLIND_BELOW and (nuisance.label, nuisance.kind) in erased
        )
        # On most of a class, it is in the test images too, so no figure shows how the model does without it.
        grave = nuisance.kind not in _MAYBE_NATURAL and (relied_on or (nuisance.share >= 0.5 and not new and not blind))
        figures = nuisance.share, nuisance.others, nuisance.images, nuisance.carriers[:_SHOWN], tried
        return Shortcut(
            nuisance.label, nuisance.kind, nuisance.what, *figures, "critical" if grave else "warning", blind
        )

    watched = {label: sum(item.sha256 in watermark_scores for item in members) for label, members in by_class.items()}
    unwatched = [label for label in classes if label not in unchecked and watched[label] < _LEAST_WATCHED]
    return ShortcutSearch(list(map(judged, find_nuisances(items, open_image, watermark_scores))), unchecked, unwatched)


def findings(check: ShortcutSearch, new: bool) -> Iterator[Finding]:
    alike = defaultdict(list)
    for shortcut in check.found:
        alike[shortcut.kind, shortcut.severity, shortcut.erased].append(shortcut)
    for (kind, severity, erased), group in alike.items():
        first, *more = sorted(group, key=lambda shortcut: shortcut.others - shortcut.share)
        message = (
            f"{first.share:.0%} of the images of '{first.label}' have {first.what}, against {first.others:.0%} of the "
            "others. "
        )
        if tried := first.reliance:
            message += (
                f"Copied onto {tried.images} images of other classes, it made the model call {tried.flipped} of them "
                f"'{first.label}', and multiplied the odds of that class by {np.exp(tried.raised):,.1f}."
            )
        else:
            message += "That is CLIP's judgement. No fixed mark was found that could be copied to test the model."
        message += " The accuracy for that class may not hold on images without it."
        if more:
            message += f" The same kind of thing sets apart {quoted([shortcut.label for shortcut in more])}."
        step = "Remove it from the images, or add images of the class without it, and train again."
        if erased:
            message += " An edit has made the concepts blind to a copy of it."
        else:
            step += f" Failing that, use: cbmflow edit --ban {_BANNED_AS[kind]}"
        if new:
            step = "Remove it before these images are used to judge a model, or to train one."
        if kind in _MAYBE_NATURAL:
            step = f"See the examples in the report. If it is no part of what the class looks like: {step.lower()}"
        yield Finding("shortcut", severity, message, step, [shortcut.label for shortcut in (first, *more)])


def open_small(image_file: Callable[[str], Path], bit_depth: int, item: Item) -> Image.Image:
    image = decode(image_file(item.sha256), _DECODED_SIDE, bit_depth=bit_depth)
    return image.reduce(max(1, min(image.size) // _DECODED_SIDE))


class ShortcutCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        erased = [pair for status in evidence.model.edit_statuses for pair in status.erased]
        open_image = partial(open_small, evidence.image_file, evidence.dataset.bit_depth)
        scores = evidence.watermark_scores
        found = find_shortcuts(
            evidence.searched, open_image, scores, evidence.classes, evidence.logits_of, evidence.new, erased
        )
        result = CheckResult(findings(found, evidence.new), data={"shortcuts": found})
        if found.unchecked:
            result.not_checked.append(
                f"Shortcuts in {quoted(found.unchecked)}: that takes {LEAST_IMAGES} images of a class, and other "
                "classes to compare with."
            )
        if found.unwatched:
            result.not_checked.append(
                f"Watermarks with no fixed place in {quoted(found.unwatched)}: the teacher has seen too few of "
                "their images."
            )
        return result
