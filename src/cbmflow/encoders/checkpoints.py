"""Put a user's weights into a network, without running any code from their file."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from cbmflow.errors import UserError

_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")
"""Classifiers that only training uses."""
# Training scripts store their options and their scores beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]
_ADVICE = "Where you trust it, load it and save its weights alone: torch.save(network.state_dict(), 'weights.pt')"


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            content: Any = torch.load(path, "cpu", weights_only=True)
    except Exception:  # a damaged file raises many kinds
        raise UserError(
            f"backbone.checkpoint {path} is damaged, or holds pickled objects, which cbmflow does not run. {_ADVICE}"
        ) from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise UserError(f"backbone.checkpoint {path} holds no weights by name. {_ADVICE}")
    return {str(name): value for name, value in content.items() if torch.is_tensor(value)}


def load_into(network: torch.nn.Module, path: Path, classifier: str) -> bool:
    """Every weight must be there, but those of the last layer, `classifier`, which takes the checkpoint's width.

    Returns whether that layer was there.
    """
    state, expected = _read(path), network.state_dict()
    first = next(iter(expected), "")
    # DataParallel, torch.compile and training frameworks each put a prefix before every name.
    prefix = min((name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}")), key=len, default="")
    state = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    found, heads = f"{classifier}.weight" in state, []
    if classifier:  # a distilled model has a second one, of the same shape
        shape = expected[f"{classifier}.weight"].shape
        heads = [
            name
            for name, layer in network.named_modules()
            if name == classifier
            or (name.startswith("head") and getattr(getattr(layer, "weight", None), "shape", ()) == shape)
        ]
    for layer in map(network.get_submodule, heads if found else []):
        for name, own in list(layer.named_parameters()):
            setattr(
                layer, name, torch.nn.Parameter(torch.zeros(len(state[f"{classifier}.weight"]), *own.shape[1:]), False)
            )
    expected = network.state_dict()
    excused = ("num_batches_tracked", *(f"{head}.{part}" for head in heads if not found for part in ("weight", "bias")))
    problems = [f"it lacks '{name}'" for name in expected if name not in state and not name.endswith(excused)]
    problems += [
        f"the network has no '{name}'" for name in state if name not in expected and not name.startswith(_AUXILIARY)
    ]
    problems += [
        f"'{name}' is {tuple(state[name].shape)}, not {tuple(own.shape)}"
        for name, own in expected.items()
        if name in state and state[name].shape != own.shape
    ]
    if problems:
        raise UserError(
            f"backbone.checkpoint {path} does not fit backbone.model: {problems[0]} ({len(problems)} differences in "
            "all). Name the architecture that it was trained with or, if you changed that, build it in a function and "
            "use python:module:factory."
        )
    network.load_state_dict(state, strict=False)
    return found
