"""Tell an image's subject from its background, with no label, and put one image's subject on another's background.

DINOv2's attention marks some patches as surely subject, and the image's edge others as surely background. Over many
images, Fisher's discriminant between the two then rates every patch. An image's own colours sharpen the edge.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt, gaussian_filter, maximum_filter

from cbmflow import devices, hub
from cbmflow.encoders.image import reduced_precisions
from cbmflow.matrices import spans

MODEL = "facebook/dinov2-small"
SIDE = 224
_GRID = 16
_BATCH = 16
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_USUAL_PLACES, _MOST_ATTENDED = 0.25, 0.12
_SUBJECT_FROM, _NEVER_UNDER, _HOLE_FROM = 0.7, 0.3, 0.55
"""Of the way from the mean background patch to the mean subject patch."""
_BESIDE_COLOUR = 4
_MOST_HOLE = 0.85
_LEARNED_FROM = 200


@cache
def _network() -> Any:
    from transformers import AutoModel

    network = hub.pretrained(AutoModel.from_pretrained, MODEL, [hub.WEIGHTS], attn_implementation="eager")
    return network.eval().to(devices.best_device())


def squared(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


@torch.inference_mode()
def _look(squares: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each patch's features (n, patches, d), and the attention (n, patches) that the whole image pays it."""
    network, patches, attention = _network(), [], []
    for some in spans(len(squares), _BATCH):
        pixels = torch.from_numpy((np.stack(squares[some]) / np.float32(255) - _MEAN) / _DEVIATION)
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in reduced_precisions()):
            seen = network(pixels.permute(0, 3, 1, 2).to(network.device), output_attentions=True)
        patches.append(seen.last_hidden_state[:, 1:].float().cpu().numpy())
        attention.append(seen.attentions[-1][:, :, 0, 1:].float().mean(dim=1).cpu().numpy())
    return np.concatenate(patches), np.concatenate(attention)


def _highest(rows: np.ndarray, share: float) -> np.ndarray:
    return (-rows).argsort(axis=1, kind="stable").argsort(axis=1) < share * rows.shape[1]


def subject_maps(squares: Iterable[np.ndarray]) -> np.ndarray:
    """(n, grid, grid): about 1 on the subject and 0 on the background. The first images teach what is which."""
    squares = iter(squares)
    patches, attention = _look(list(islice(squares, _LEARNED_FROM)))
    edge = np.pad(np.zeros((_GRID - 2, _GRID - 2), bool), 1, constant_values=True).ravel()
    smooth = gaussian_filter(attention.reshape(-1, _GRID, _GRID) ** 0.5, 1, axes=(1, 2)).reshape(attention.shape)
    # A flower behind a person draws attention too, but in another place each time.
    usual = _highest(smooth.mean(axis=0, keepdims=True) * ~edge, _USUAL_PLACES)
    sure, around = patches[_highest(smooth * usual, _MOST_ATTENDED)], patches[:, edge].reshape(-1, patches.shape[2])
    spread, background = (np.cov(sure.T) + np.cov(around.T)) / 2, around.mean(axis=0)
    apart = sure.mean(axis=0) - background
    line = np.linalg.solve(spread + (np.trace(spread) / len(spread) + 1e-9) * np.eye(len(spread)), apart)
    line = (line / max(float(line @ apart), 1e-12)).astype(np.float32)
    maps = [patches @ line]
    while some := list(islice(squares, _LEARNED_FROM)):
        maps.append(_look(some)[0] @ line)
    return (np.concatenate(maps) - background @ line).reshape(-1, _GRID, _GRID)


def looks_of(backgrounds: Sequence[np.ndarray]) -> np.ndarray:
    """(n, d). Half the size is enough for a background."""
    return _look([np.asarray(Image.fromarray(each).reduce(2)) for each in backgrounds])[0].mean(axis=1)


def _fine(subject: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(subject).resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def mask_of(square: np.ndarray, subject: np.ndarray) -> np.ndarray:
    """(SIDE, SIDE), true on the subject."""
    fine, colours = _fine(subject), (square >> 5).astype(int) @ (64, 8, 1)

    def share(part: np.ndarray) -> np.ndarray:
        return (np.bincount(colours[part], minlength=512) + 1) / (part.sum() + 512)

    mask = fine > _SUBJECT_FROM
    for _ in range(2):
        by_colour = np.log(share(mask) / share(~mask)).clip(-4, 4)[colours]
        mask = (gaussian_filter(_BESIDE_COLOUR * (fine - _SUBJECT_FROM) + by_colour, 1.5) > 0) & (fine > _NEVER_UNDER)
    return mask


def background_of(square: np.ndarray, subject: np.ndarray) -> np.ndarray | None:
    """With the subject and a margin painted over by what is around them. None, if next to nothing is left."""
    hole = maximum_filter(mask_of(square, subject), SIDE // _GRID) | (_fine(subject) > _HOLE_FROM)
    if hole.mean() > _MOST_HOLE:
        return None
    rows, columns = distance_transform_edt(hole, return_distances=False, return_indices=True)
    return np.where(hole[..., None], gaussian_filter(square[rows, columns], 5, axes=(0, 1)), square)


def on_background(image: Image.Image, subject: np.ndarray, background: np.ndarray) -> Image.Image:
    mask = Image.fromarray(gaussian_filter(mask_of(squared(image), subject) * np.uint8(255), 1)).resize(image.size)
    return Image.composite(image, Image.fromarray(background).resize(image.size, Image.Resampling.BICUBIC), mask)
