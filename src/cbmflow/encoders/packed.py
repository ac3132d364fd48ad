"""``backbone.safetensors``: a backbone that no hub holds, in one file that travels with its model.

The file's metadata has, for the features and for any classifier of its own, the network's graph. For the rare network
that cannot be traced, it has the place to read in what the user's factory builds.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch

from cbmflow.encoders import factories, preprocessing
from cbmflow.encoders.graph import Graph, Untraceable, trace
from cbmflow.encoders.layers import LayerTap, Place
from cbmflow.encoders.spec import CLASSIFIER, EncoderSpec
from cbmflow.errors import UserError
from cbmflow.logs import log

_TRIAL = "(trial)"


def trial_pixels(transform: preprocessing.Transform) -> torch.Tensor:
    return torch.stack([transform(image) for image in preprocessing.trial_images()[:3]])


def as_graphs(parts: Mapping[str, torch.nn.Module], preprocess: dict[str, Any]) -> bytes:
    """`parts` are the ``features`` and perhaps the ``classifier``. Raises Untraceable."""
    if "resize" not in preprocess:
        raise Untraceable("its preprocessing is more than a resize and a central crop")
    pixels = trial_pixels(preprocessing.rebuilt(preprocess))
    tensors: dict[str, torch.Tensor] = {}
    graphs = {name: trace(part, pixels, tensors) for name, part in parts.items()}
    return safetensors.torch.save(tensors, {"cbmflow": json.dumps({"graphs": graphs})})


def _tried(network: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    """One image at a time, with a dark one and a bright one, as such a network often branches on its values."""
    flat = (torch.full_like(pixels[0], float(level)) for level in pixels.aminmax())
    return torch.cat([network(image[None].clone()) for image in (*pixels, *flat)])


def as_code(parts: dict[str, LayerTap], pixels: torch.Tensor, source: str) -> bytes:
    """`source` stands for the code, so that a change to it makes another backbone."""
    state = parts["features"].network.state_dict() | {_TRIAL: _tried(parts["features"], pixels)}
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    places = {name: asdict(part.place) for name, part in parts.items()}
    return safetensors.torch.save(tensors, {"cbmflow": json.dumps({"places": places, "source": source})})


def contents(spec: EncoderSpec) -> dict[str, Any]:
    with safetensors.safe_open(spec.packed_file(), "pt") as file:
        return json.loads(file.metadata()["cbmflow"])


def has_classifier(spec: EncoderSpec) -> bool:
    described = contents(spec)
    return "classifier" in (described.get("graphs") or described["places"])


def unpack(spec: EncoderSpec) -> tuple[torch.nn.Module, Any]:
    """The network, up to one vector an image, and its preprocessing."""
    described, tensors = contents(spec), safetensors.torch.load_file(spec.packed_file())
    part = "classifier" if spec.layer == CLASSIFIER else "features"
    if "graphs" in described:
        try:
            return Graph(described["graphs"][part], tensors), preprocessing.rebuilt(spec.preprocess)
        except Untraceable as error:
            raise UserError(f"Cannot run {spec.name}: {error}. Upgrade PyTorch, or train the model again.") from None
    network, own, source = factories.build(spec.name)
    transform, expected = preprocessing.rebuilt(spec.preprocess, own), tensors.pop(_TRIAL)
    try:
        for name, tensor in network.named_parameters():  # a checkpoint may have given the classifier another width
            tensor.data = tensors.get(name, tensor.data)
        network.load_state_dict(tensors, strict=False)
        with torch.no_grad():
            features = _tried(LayerTap(network, Place(**described["places"]["features"])), trial_pixels(transform))
        torch.testing.assert_close(features, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    except Exception:  # the user's code may raise anything
        raise UserError(
            f"{spec.name} no longer computes what this model was trained on. Restore its code, or train again."
        ) from None
    if source != described["source"]:
        log.warning("The code of %s has changed since this model was trained, though not on trial images.", spec.name)
    return LayerTap(network, Place(**described["places"][part])), transform
