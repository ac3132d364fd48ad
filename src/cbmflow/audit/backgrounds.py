"""Whether backgrounds tell the classes, and whether a model relies on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice, zip_longest

import numpy as np
from PIL import Image
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

from cbmflow.audit import subjects
from cbmflow.audit.nuisance_search import by_class_of
from cbmflow.audit.reliance import Reliance, reliance
from cbmflow.data.dataset import Item

LEAST_IMAGES = 15
NOT_LOADED = f"{subjects.MODEL} could not be loaded"
_A_CLASS = 32
_IN_ALL = 600
_LEAST_SIDE = 64
_RIDGES = np.array([0.1, 1, 10])
_TELLING, _PLAINLY_TELLING = 0.9, 0.93
"""A field of tulips behind a tulip can reach the first, so one class must reach the second."""
_MOST_SUSPECTS = 6
_HOSTS = 32
_SHOWN = 3

Open = Callable[[Item], Image.Image]


@dataclass(frozen=True)
class Survey:
    """Of some images of each class. No model has a part in it."""

    items: list[Item] = field(default_factory=list)
    told: dict[str, float] = field(default_factory=dict)
    """For each class, how well the background alone tells it from the others, as an area under the ROC curve."""
    accuracy: float | None = None
    """Balanced, of a classifier that sees only backgrounds."""
    why_not: str = ""


@dataclass(frozen=True)
class Swap:
    """An image's subject on the background of another."""

    image: Item
    background: Item
    before: str
    after: str
    picture: str
    """The content hash of the result."""


@dataclass(frozen=True)
class BackgroundTest:
    label: str
    told: float
    reliance: Reliance
    """Beside the same subjects on other backgrounds of their own class."""
    swaps: list[Swap]


def survey(items: Sequence[Item], open_image: Open) -> tuple[Survey, np.ndarray]:
    """With the `subject_maps` of its items. Of very many classes, only the largest are looked at."""
    large = sorted((some for some in by_class_of(items).values() if len(some) >= LEAST_IMAGES), key=len, reverse=True)
    large, nothing = large[: _IN_ALL // LEAST_IMAGES], np.zeros(0, np.float32)
    if len(large) < 2:
        return Survey(why_not=f"that takes {LEAST_IMAGES} images in each of two classes"), nothing
    in_turn = chain.from_iterable(islice(zip_longest(*large), min(_A_CLASS, _IN_ALL // len(large))))
    chosen = [item for item in in_turn if item]
    if np.median([min(open_image(item).size) for item in chosen[:LEAST_IMAGES]]) < _LEAST_SIDE:
        return Survey(why_not=f"the images are under {_LEAST_SIDE} pixels"), nothing
    squares = [subjects.squared(open_image(item)) for item in chosen]
    maps = subjects.subject_maps(squares)
    backgrounds = {n: bare for n, bare in enumerate(map(subjects.background_of, squares, maps)) if bare is not None}
    chosen, rows = [chosen[n] for n in backgrounds], list(backgrounds)
    classes, labels = np.unique([item.label for item in chosen], return_inverse=True)
    if 2 * len(chosen) < len(squares) or len(classes) < 2:
        return Survey(why_not="most images have no background apart from their subject"), nothing
    looks = subjects.looks_of(list(backgrounds.values()))
    # With a scoring, scikit-learn keeps each image's prediction by a fit to all the others.
    ridge = RidgeCV(_RIDGES * (looks.var(axis=0).sum() or 1), scoring="r2", store_cv_results=True)
    scores = ridge.fit(looks, np.eye(len(classes))[labels]).cv_results_[..., list(ridge.alphas).index(ridge.alpha_)]
    told = {str(label): float(roc_auc_score(labels == k, scores[:, k])) for k, label in enumerate(classes)}
    accuracy = float(np.mean([(scores[labels == k].argmax(axis=1) == k).mean() for k in range(len(classes))]))
    return Survey(chosen, told, accuracy), maps[rows]


def swap_backgrounds(
    found: Survey,
    maps: np.ndarray,
    open_image: Open,
    classes: Sequence[str],
    logits: Callable[[list[Image.Image]], np.ndarray],
    keep: Callable[[Image.Image], str],
) -> list[BackgroundTest]:
    """For the classes that are best told by their backgrounds. `keep` stores a picture, and gives its content hash."""
    if max(found.told.values(), default=0) < _PLAINLY_TELLING:
        return []
    suspects = sorted((label for label in found.told if found.told[label] >= _TELLING), key=lambda k: -found.told[k])
    items, places, controls = found.items, range(len(found.items)), dict[int, np.ndarray]()

    def swapped(host: int, donor: int) -> Image.Image:
        background = subjects.background_of(subjects.squared(open_image(items[donor])), maps[donor])
        assert background is not None
        return subjects.on_background(open_image(items[host]), maps[host], background)

    def at_home(host: int) -> Image.Image:
        """Pasting alone changes an answer now and then, which must not count."""
        return swapped(host, next(n for n in [*places[host + 1 :], *places] if items[n].label == items[host].label))

    def test(label: str) -> BackgroundTest:
        hosts = [n for n in places if items[n].label != label][:_HOSTS]
        donors = list(islice(cycle(n for n in places if items[n].label == label), len(hosts)))
        if new := [host for host in hosts if host not in controls]:
            controls.update(zip(new, logits(list(map(at_home, new))), strict=True))
        pictures, k = list(map(swapped, hosts, donors)), classes.index(label)
        before, after = np.array([controls[host] for host in hosts]), logits(pictures)
        was, now = before.argmax(axis=1), after.argmax(axis=1)
        swaps = [
            Swap(items[hosts[n]], items[donors[n]], classes[was[n]], classes[now[n]], keep(pictures[n]))
            for n in np.argsort((was == k) | (now != k), kind="stable")[:_SHOWN]
        ]
        return BackgroundTest(label, found.told[label], reliance(before, after, k), swaps)

    return list(map(test, suspects[:_MOST_SUSPECTS]))
