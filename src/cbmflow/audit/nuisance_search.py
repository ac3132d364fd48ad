"""Find the nuisances that single out one class: marks, borders, colour casts, darkness, blur and size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import hypergeom, mannwhitneyu

from cbmflow import files
from cbmflow.audit import nuisances
from cbmflow.audit.nuisances import Look
from cbmflow.audit.outlines import Outline
from cbmflow.data.dataset import Item
from cbmflow.data.decode import decode, size_of

LEAST_IMAGES = 20
"""Of a class. Fewer cannot show a pattern."""
LEAST_WATCHED = 10
WATERMARK_TEXTS = ("a photo with a watermark", "a photo")
_DECODED_SIDE = 336
_IMAGES_IN_ALL = 4000
_IMAGES_A_CLASS = (40, 100)
_COMPARED = 200
_FALSE_ALARM = 0.002
"""For each kind, over all classes."""
_LEAST_EXCESS = 0.25
_MATCH = 0.25
_TRUE_MATCH = 0.5
"""A stamp matches this well. Subjects that only lie in one place, as cells do, match less."""
_LEAST_WATERMARK = 0.045
_LEAST_CAST = 24
_CAST_AUC = 0.72
_IN_CORNERS = 0.33
_BLACK = 24
_QUALITY_AUC = 0.85
_HUES = ("red", "yellow", "green", "cyan", "blue", "magenta")
_HUE_AXES = np.array([(2, -1, -1), (1, 1, -2), (-1, 2, -1), (-2, 1, 1), (-1, -1, 2), (1, -2, 1)])

Plant = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class Nuisance:
    label: str
    kind: str
    what: str
    carriers: list[Item]
    images: int
    others: float
    plant: Plant | None
    place: Callable[[Image.Image], Outline] | None = None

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
        if LEAST_WATCHED <= len(own) <= len(seen) - LEAST_WATCHED:
            own, rest = own[np.argsort(-values[own])], np.delete(values, own)
            usual = max(np.quantile(rest, 0.95), np.median(rest) + _LEAST_WATERMARK)
            ranked = [seen[i] for i in own]
            yield _nuisance("watermark", "a watermark", ranked, values[own] > usual, rest > usual, None, len(classes))


def _cast(items: list[Item], own: np.ndarray, rest: np.ndarray, corners: float, tests: int) -> Nuisance | None:
    """`own` and `rest` are the levels of images, (n, 2, 2, 3). `corners` is how light the class's typically are."""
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
    is_on_black = point == 1 and corners < _BLACK  # then the brightest spot is the subject itself
    if strength[point] < _LEAST_CAST or not reaches or not apart or is_on_black:
        return None
    halfway, order = (np.median(along) + np.median(along_rest)) / 2, np.argsort(-along)
    what = f"a {_HUES[int((_HUE_AXES @ shift[point]).argmax())]} colour cast"
    plant = partial(nuisances.with_cast, shift=shift)
    return _nuisance(
        "cast", what, [items[i] for i in order], along[order] > halfway, along_rest > halfway, plant, tests
    )


def _lacking(items: list[Item], own: np.ndarray, rest: np.ndarray, tests: int) -> Iterator[Nuisance | None]:
    """`own` and `rest` are (n, 3): side, light and sharpness. A small image is blurred too, which is no news."""
    typical, usual = np.median(own, axis=0), np.median(rest, axis=0)
    kinds: list[tuple[str, str, float, Plant]] = [
        ("size", f"a small size, near {typical[0]:.0f} pixels", 0.6, partial(nuisances.shrunk, side=typical[0])),
        ("dark", "little light", 0.7, partial(nuisances.darkened, share=typical[1] / max(usual[1], 1))),
        ("blur", "a blur", 0.6, partial(nuisances.blurred, sharpness=typical[2])),
    ]
    is_small = False
    for at, (kind, what, most, plant) in enumerate(kinds):
        apart = mannwhitneyu(rest[:, at], own[:, at]).statistic >= _QUALITY_AUC * len(own) * len(rest)
        if apart and typical[at] <= most * usual[at] and not (is_small and kind == "blur"):
            halfway, is_small = (typical[at] + usual[at]) / 2, is_small or kind == "size"
            yield _nuisance(kind, what, items, own[:, at] < halfway, rest[:, at] < halfway, plant, tests)


def _in_pixels(
    samples: Mapping[str, list[Item]], open_image: Callable[[Item], Image.Image]
) -> Iterator[Nuisance | None]:
    """One class's pixels are in memory at a time, beside a few of each class to compare marks with."""
    borders, levels, qualities, donors, marks = {}, {}, {}, {}, {}
    compared: list[tuple[str, Look]] = []
    with ThreadPoolExecutor(4) as pool:
        for number, (label, items) in enumerate(samples.items()):
            looks = list(pool.map(lambda item: nuisances.look_at(open_image(item)), items))
            borders[label] = np.array([look.has_border for look in looks])
            levels[label] = np.array([look.levels for look in looks])
            qualities[label] = np.array([(look.side, look.light, look.sharpness, look.corners) for look in looks])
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
            if border := _nuisance("border", "a border", items, borders[label], others, plant, len(samples)):
                yield replace(border, place=nuisances.inside_border)
        if (shared := marks[label]) and not border:  # a border's edge is a mark too
            mark, matches = shared
            others = np.array([mark.match(look) > _MATCH for other, look in compared if other != label])
            what, has = "the same mark in the same place", matches > _MATCH
            found = _nuisance("mark", what, items, has, others, mark.on, len(samples))
            if found and np.median(matches[has]) >= _TRUE_MATCH:
                yield replace(found, place=mark.outline)
        own, theirs = qualities[label], np.concatenate([qualities[other] for other in rest])
        yield from _lacking(items, own[:, :3], theirs[:, :3], len(samples))
        yield _cast(items, levels[label], np.concatenate([levels[o] for o in rest]), np.median(own[:, 3]), len(samples))


def by_class_of(items: Sequence[Item]) -> dict[str, list[Item]]:
    by_class: dict[str, list[Item]] = defaultdict(list)
    for item in {item.group: item for item in items}.values():  # copies of one picture share all their detail
        by_class[item.label].append(item)
    return by_class


def find_nuisances(
    items: Sequence[Item],
    open_image: Callable[[Item], Image.Image],
    watermark_scores: Mapping[str, float],
    found_clean: Path | None = None,
) -> list[Nuisance]:
    """The nuisances that single out a class, whatever any model makes of them.

    `items` are in random order. `watermark_scores` is by content hash, and need not cover them all. The file
    `found_clean` is made if their pixels show nothing, and then spares the next search.
    """
    by_class = by_class_of(items)
    if len(by_class) < 2 or max(map(len, by_class.values())) < LEAST_IMAGES:
        return []
    size = int(np.clip(_IMAGES_IN_ALL // len(by_class), *_IMAGES_A_CLASS))
    samples = {label: members[:size] for label, members in by_class.items()}
    in_pixels = () if found_clean and found_clean.exists() else _in_pixels(samples, open_image)
    found = {(nuisance.label, nuisance.kind): nuisance for nuisance in in_pixels if nuisance}
    if found_clean and not found:
        files.write(found_clean, b"")
    for seen in filter(None, _watermarks(by_class, watermark_scores)):
        border, mark = found.get((seen.label, "border")), found.pop((seen.label, "mark"), None)
        if mark:
            fuller = max(seen, mark, key=lambda nuisance: nuisance.share)
            found[seen.label, "watermark"] = replace(
                fuller, kind=seen.kind, what=seen.what, plant=mark.plant, place=mark.place
            )
        elif not border or seen.share > border.share:  # CLIP takes some borders for watermarks
            found[seen.label, "watermark"] = seen
    return list(found.values())


def open_small(image_file: Callable[[str], Path], bit_depth: int, item: Item) -> Image.Image:
    """Its `info` has the shorter `side` of the file."""
    image = decode(image_file(item.sha256), _DECODED_SIDE, bit_depth=bit_depth)
    small = image.reduce(max(1, min(image.size) // _DECODED_SIDE))
    small.info["side"] = min(size_of(image_file(item.sha256)))
    return small
