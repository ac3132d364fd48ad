"""Read one vector an image from any place in a network."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cbmflow.errors import UserError, suggest

_OUTPUTS = ("logits", "image_embeds", "pooler_output", "last_hidden_state")


@dataclass(frozen=True)
class Place:
    layer: str = ""
    """A module's name. The whole network has none."""
    before: bool = False
    """Whether its input is read, and not its output."""
    pool: str = "mean"
    images: int = 0
    channels: int = 1
    """With `images`, which axis of that tensor is which."""
    prefix: int = 0
    """How many class and register tokens come before the patches."""


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, Mapping):
        return _tensor(next((value[key] for key in _OUTPUTS if value.get(key) is not None), [*value.values()]))
    return _tensor(value[0]) if isinstance(value, list | tuple) else value


def read(
    network: torch.nn.Module,
    layer: str,
    before: bool,
    pixels: torch.Tensor,
    keep: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
) -> torch.Tensor | None:
    """What passes a layer the first time, if a tensor does. `keep` takes it before a later layer can overwrite it."""
    seen: list[torch.Tensor] = []

    def note(module: torch.nn.Module, inputs: Any, output: Any = None) -> None:
        if not seen and torch.is_tensor(values := _tensor(inputs if before else output)):
            seen.append(keep(values))

    if layer:
        part = network.get_submodule(layer)
        with part.register_forward_pre_hook(note) if before else part.register_forward_hook(note):
            network(pixels)
    else:
        note(network, (pixels,), network(pixels))
    return seen[0] if seen else None


class LayerTap(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, place: Place) -> None:
        super().__init__()
        self.network, self.place = network, place

    def forward(self, pixels: torch.Tensor) -> torch.Tensor | None:
        return read(self.network, self.place.layer, self.place.before, pixels, self._pooled)

    def _pooled(self, values: torch.Tensor) -> torch.Tensor:
        if values.ndim <= 2:
            return values.clone()
        place = self.place
        values = values.movedim((place.images, place.channels), (0, 1)).flatten(2)
        if place.pool == "cls":
            return values[:, :, 0].clone()
        return values[:, :, place.prefix :].amax(2) if place.pool == "max" else values[:, :, place.prefix :].mean(2)


def last_run(network: torch.nn.Module, pixels: torch.Tensor) -> tuple[str, int] | None:
    """The last linear or convolutional layer to run, and its width, if the network's output is as wide."""
    ran: list[tuple[str, int]] = []
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if name and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                entry = name, len(layer.weight)
                hooks.enter_context(layer.register_forward_hook(partial(lambda e, *_: ran.append(e), entry)))
        output = read(network, "", False, pixels)
    return ran[-1] if ran and output is not None and output.shape[1:] == ran[-1][1:] else None


def locate(network: torch.nn.Module, layer: str, before: bool, pool: str, pixels: torch.Tensor) -> Place:
    """Find how a layer's values are laid out, from their shape for two images and for three."""
    names = [name for name, _ in network.named_modules() if name]
    if layer and layer not in names:
        inner = [name for name in names if name.endswith(f".{layer}")]
        hint = f" Did you mean '{inner[0]}'?" if inner else suggest(layer, names)
        raise UserError(
            f"The backbone has no layer '{layer}'.{hint} Set backbone.layer to one of "
            f"{', '.join(name for name, _ in network.named_children())}, or to a part of one."
        )
    two, three = (read(network, layer, before, pixels[:count].clone()) for count in (2, 3))
    what = f"The backbone's layer '{layer}'" if layer and not before else "The backbone's last layer"
    if two is None or three is None:
        raise UserError(f"{what} gives no tensor when the network runs. Set backbone.layer to a layer that does.")
    images = [axis for axis, sizes in enumerate(zip(two.shape, three.shape, strict=True)) if sizes == (2, 3)]
    if two.ndim not in (2, 3, 4) or images not in ([0], [1] if two.ndim == 3 else [0]):
        raise UserError(
            f"{what} gives {tuple(two.shape)} for two images, which is not a vector, tokens or a map for each. Set "
            "backbone.layer to a whole block."
        )
    aspect = pixels.shape[2] / pixels.shape[3]
    if two.ndim == 3:
        prefix = _leading_tokens(two.shape[1 - images[0]], aspect, getattr(network, "num_prefix_tokens", 0))
        place = Place(layer, before, pool, images[0], 2, prefix)
    else:
        sides = [abs(math.log(a / b / aspect)) for a, b in zip(two.shape[1:], two.shape[2:], strict=False)]
        last = sides and (sides[0], getattr(network, "output_fmt", "") != "NHWC") < (sides[1], True)
        place = Place(layer, before, pool, channels=3 if last else 1)
    if pool != "mean" and two.ndim == 2:
        raise UserError(
            f"{what} is pooled already. Name an earlier one in backbone.layer, or set backbone.pool to mean."
        )
    if pool == "cls" and not place.prefix:
        raise UserError(f"{what} has no class token. Set backbone.pool to mean or max.")
    return place


def _leading_tokens(count: int, aspect: float, declared: int) -> int:
    """How many of so many tokens lie outside a grid of the image's shape, if that is only a few."""
    for extra in (n for n in (declared, *range(9)) if n < count):
        rows = max(1, round(math.sqrt((count - extra) * aspect)))
        if rows * round(rows / aspect) == count - extra:
            return extra
    return declared
