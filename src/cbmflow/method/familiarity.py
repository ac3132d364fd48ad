"""Whether an image is like the training images, from a few statistics of their features.

Four signs are added up, each scaled by its spread among held-out training images:
- how far the features lie outside the training images' main axes;
- what share of their whole distance from the mean that is;
- how little their direction from the mean is that of any class;
- with a backbone that reads text, how far above the usual the likeliest kind of scene scores.

A blank or a noisy picture may lie near the mean of varied photos. So it is known by its own direction.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from cbmflow.method.rules import class_means

LEAST_IMAGES = 20
_AXES = 32, 128
_FOLDS = 5
_TAIL = 0.1
_CAUTION = 0.8
"""Of the share that may be declined, this much is aimed at."""
_IF_EMPTY = 0.1
"""So much of it is left for images that seem empty."""
_LEAST_EMPTY = 0.5
_TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Familiarity:
    """Its arrays are NumPy's, or else those of the `library` that a method is given."""

    centre: Any
    """(d,), of the features at length 1."""
    axes: Any
    classes: Any
    """Directions from the centre, as are `scenes` and `empty`."""
    scenes: Any
    empty: Any
    weights: Any
    limits: Any
    """Of the sum of the signs, and of the cosine to an empty picture."""
    class_means: Any
    """(K, M), of the concepts. With `spreads` (M,) within classes, they only say how an image is unusual."""
    spreads: Any

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Familiarity":
        return cls(**{field.name: np.array(arrays[field.name], np.float32, order="C") for field in fields(cls)})

    def excess(self, features: Any, library: Any = np) -> Any:
        """Above zero for an image that is unlike the training images."""
        signs = _signs(features, self.centre, self.axes, self.classes, self.scenes, library)
        emptiness = library.amax(_unit(_unit(features) - self.centre) @ self.empty.T, 1)
        return library.maximum(signs @ self.weights - self.limits[0], emptiness - self.limits[1])


def _squares(rows: Any) -> Any:
    return (rows * rows).sum(1).clip(min=_TINY)


def _unit(rows: Any) -> Any:
    return rows / _squares(rows)[:, None] ** 0.5


def _signs(features: Any, centre: Any, axes: Any, classes: Any, scenes: Any, library: Any = np) -> Any:
    centred = _unit(features) - centre
    outside, whole = library.log(_squares(centred - centred @ axes.T @ axes)), library.log(_squares(centred))
    classless, scenic = -library.amax(_unit(centred) @ classes.T, 1), library.amax(centred @ scenes.T, 1)
    return library.stack([outside, outside - whole, classless, scenic], 1)


def _shape(unit: np.ndarray, labels: np.ndarray, scenes: np.ndarray) -> dict[str, np.ndarray]:
    centred = unit - (centre := unit.mean(axis=0))
    classes = _unit(class_means(centred, np.unique(labels, return_inverse=True)[1]))
    count = max(1, min(int(np.clip(len(classes), *_AXES)), len(unit) // 4, unit.shape[1] // 4))
    axes = np.linalg.eigh((centred.T @ centred).astype(float))[1][:, -count:].T
    spreads = (centred @ scenes.T).std(axis=0)
    scenes = scenes / np.where(spreads > 1e-6, spreads, np.inf)[:, None]
    return {"centre": centre, "axes": axes, "classes": classes, "scenes": scenes}


def empty_pictures() -> list[Image.Image]:
    """Plain colours, and noise in grey and in colour, from coarse to fine."""
    rng = np.random.default_rng(1)
    colours = [*product((0, 255), repeat=3), *((grey,) * 3 for grey in (64, 128, 192))]
    colours += [(150, 110, 80), (80, 140, 90), (90, 110, 170), (170, 120, 170), (200, 200, 140)]
    noise = (rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (40, 100, 224, 600))
    coloured = [*(Image.new("RGB", (224, 224), colour) for colour in colours), *map(Image.fromarray, noise)]
    return coloured + [image.getchannel(0) for image in coloured[-4:]]


def limit_for(scores: np.ndarray, share: float) -> float:
    """What a further score exceeds with a chance of at most `share`.

    Few scores do not reach so far out, so the highest are also taken to fall off exponentially.
    """
    ordered, count = np.sort(scores)[::-1], len(scores)
    if share * (count + 1) >= 1:
        return float(ordered[max(math.floor(_CAUTION * share * (count + 1)) - 1, 0)])
    tail = max(5, round(_TAIL * count))
    excess = float((ordered[:tail] - ordered[tail]).sum())
    return float(max(ordered[0], ordered[tail] + excess * ((tail / (count * _CAUTION * share)) ** (1 / tail) - 1)))


def fit(
    features: np.ndarray,
    labels: np.ndarray,
    units: np.ndarray,
    activations: np.ndarray,
    scenes: np.ndarray | None,
    empty: np.ndarray,
    share: float,
) -> Familiarity:
    """It declines at most `share` of further images like these. Images of one unit, such as copies, stay together.

    `scenes` are the backbone's embeddings of phrases for all kinds of pictures, if it has any. `empty` are its
    features of `empty_pictures`.
    """
    rows = np.sort(np.unique(features, axis=0, return_index=True)[1])  # a repeated image is no further evidence
    unit, labels, activations = _unit(features[rows]), labels[rows], activations[rows]
    distinct = np.unique(units[rows], return_inverse=True)[1]
    scenes = np.zeros((1, unit.shape[1]), np.float32) if scenes is None else scenes - scenes.mean(axis=0)
    folds, signs = (distinct if distinct.max() else np.arange(len(unit))) % _FOLDS, np.zeros((len(unit), 4))
    for held_out in (folds == fold for fold in np.unique(folds)):
        signs[held_out] = _signs(unit[held_out], **_shape(unit[~held_out], labels[~held_out], scenes))
    spreads = np.subtract(*np.percentile(signs, [75, 25], axis=0))
    weights, shape = 1 / np.where(spreads > 1e-6, spreads, np.inf), _shape(unit, labels, scenes)
    empty = _unit(_unit(empty) - shape["centre"])
    emptiness = (_unit(unit - shape["centre"]) @ empty.T).max(axis=1)
    limits = limit_for(signs @ weights, share), max(limit_for(emptiness, _IF_EMPTY * share), _LEAST_EMPTY)
    means = class_means(activations, labels)
    by_class = {"class_means": means, "spreads": (activations - means[labels]).std(axis=0)}
    return Familiarity.of(shape | by_class | {"empty": empty, "weights": weights, "limits": np.add(limits, 1e-4)})
