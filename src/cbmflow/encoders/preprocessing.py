"""Learn what a network's own preprocessing does by trying it on images, and do the same from a description in JSON.

Every library describes its preprocessing in its own way, and a user's may be any function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image

from cbmflow.encoders.geometry import INTERPOLATIONS, OFFSETS, fitted, trial_images
from cbmflow.errors import UserError

Transform = Callable[[Image.Image], Any]

_MOST_LEVELS = 0.6
"""The mean difference, out of 255, that rounding alone can make."""


def _levels(description: dict[str, Any], transform: Transform, image: Image.Image) -> np.ndarray:
    """The transform's output with its standardising undone: (height, width, 3), from 0 to 255."""
    return 255 * (np.asarray(transform(image)).transpose(1, 2, 0) * description["std"] + description["mean"])


def _own_view(description: dict[str, Any], transform: Transform, image: Image.Image) -> np.ndarray:
    return _levels(description, transform, image).round().clip(0, 255).astype(np.uint8)


def rebuilt(description: dict[str, Any], own: Transform | None = None) -> Any:
    """A description without a ``resize`` leaves that to the network's `own` transform."""
    from torchvision import transforms

    view = partial(_own_view, description, own) if own and "resize" not in description else partial(fitted, description)
    return transforms.Compose(
        [view, transforms.ToTensor(), transforms.Normalize(description["mean"], description["std"])]
    )


def resizes_among(steps: Sequence[Any]) -> list[Any]:
    """The sizes that torchvision's steps name: of the shorter side, or of both."""
    sizes = (np.ravel(step.size).tolist() for step in steps if type(step).__name__ == "Resize" and step.size)
    return [size[0] if len(size) == 1 else size for size in sizes]


def describe(transform: Transform) -> dict[str, Any]:
    """The ``mean`` and ``std`` and, if the rest is one resize and one central crop, those."""
    chance = torch.get_rng_state()
    outputs = [transform(image) for image in trial_images()]
    shapes = {tuple(output.shape) if isinstance(output, torch.Tensor) else () for output in outputs}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 3 or shape[0] != 3:
        raise UserError(
            "The backbone's preprocessing must turn any PIL image into a tensor (3, height, width) of one size. Give "
            "it a crop or a fixed size, and do any other step in the network's forward."
        )
    again = [*map(transform, trial_images()), torch.get_rng_state()]
    if not all(map(torch.equal, again, [*outputs, chance])):
        raise UserError("The backbone's preprocessing is random. Give the one for evaluation, without augmentation.")
    black, white = (
        transform(Image.new("RGB", (400, 400), colour))[:, shape[1] // 2, shape[2] // 2].double().numpy()
        for colour in ("black", "white")
    )
    with np.errstate(all="ignore"):
        scale = {"mean": (black / (black - white)).round(6).tolist(), "std": (1 / (white - black)).round(6).tolist()}
        wanted = [_levels(scale, transform, image) for image in trial_images()]
    if not all(abs(levels - levels.clip(0, 255)).mean() <= _MOST_LEVELS for levels in wanted):
        raise UserError(
            "The backbone's preprocessing does more than resize, crop and standardise by a fixed mean and deviation. "
            "Do the rest in the network's forward."
        )

    def error(description: dict[str, Any], images: int = len(wanted)) -> float:
        pairs = zip(trial_images()[:images], wanted, strict=False)
        return max(float(abs(np.asarray(fitted(description, image)) - levels).mean()) for image, levels in pairs)

    sides = range(min(shape[1:]), 3 * max(shape[1:]) // 2 + 1)
    named = resizes_among(getattr(transform, "transforms", []))
    start = {"crop": list(shape[1:]), "interpolation": "bilinear", "offset": "rounded"}
    sizes = sorted(
        [list(shape[1:]), *named, *sides, *([side, side] for side in sides)],
        key=lambda s: error(start | {"resize": s}, 1),
    )
    candidates = (
        start | {"resize": size, "interpolation": interpolation, "offset": offset}
        for size, interpolation, offset in product(sizes[:4], INTERPOLATIONS, OFFSETS)
    )
    best = min(candidates, key=error)
    return best | scale if error(best) <= _MOST_LEVELS else scale
