"""From the `backbone` settings to a packed backbone, for any network that is not simply a hub's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cbmflow.encoders import checkpoints, layers, libraries, packed, preprocessing
from cbmflow.encoders.graph import Untraceable
from cbmflow.encoders.layers import LayerTap, Place
from cbmflow.encoders.spec import EXAMPLES, PACKED, EncoderSpec, current_sha256, resolve, timm_classifies
from cbmflow.errors import CbmflowError, UserError, describe
from cbmflow.files import sha256
from cbmflow.logs import log
from cbmflow.params import BackboneParams

_HEADS = ("fc", "head", "heads", "classifier")
FROM_MODEL = "cbmflow:"
"""Comes before a model folder whose backbone is to be used."""


@dataclass(frozen=True)
class NetworkParts:
    parts: dict[str, LayerTap]
    preprocess: dict[str, Any]
    pixels: torch.Tensor
    source: str


def _checkpoint(params: BackboneParams, root: Path) -> Path | None:
    path = root / Path(params.checkpoint).expanduser() if params.checkpoint else None
    if path and not path.is_file():
        raise UserError(f"There is no file {path}. Correct backbone.checkpoint, or set it to null.")
    return path


def model_folder(params: BackboneParams, root: Path) -> Path:
    folder = root / Path(params.model.removeprefix(FROM_MODEL)).expanduser()
    if params.checkpoint or params.layer:
        raise UserError(f"{params.model} is used as it is. Set backbone.checkpoint and backbone.layer to null.")
    if not (folder / "model.json").is_file():
        raise UserError(f"{folder} is not a cbmflow model folder. Correct backbone.model.")
    return folder


def check(params: BackboneParams, root: Path, classes: int) -> None:
    """Refuse settings that name no usable network."""
    if params.is_stock:
        resolve(params.model, "backbone.model")
    elif params.model.startswith(FROM_MODEL):
        model_folder(params, root)
    else:
        prepare(params, root, classes)


def local_files(params: BackboneParams, root: Path) -> list[str]:
    """What stands for the files that the settings name, and changes with them."""
    library, _, model = params.model.partition(":")
    folder = libraries.local_folder(model, root) if library == "hf" else None
    paths = [_checkpoint(params, root), *(sorted(folder.iterdir()) if folder else [])]
    commit = [libraries.hub_commit(model)] if library == "hf" and not folder else []
    return commit + [current_sha256(path) for path in paths if path and path.is_file()]


@torch.no_grad()
def prepare(params: BackboneParams, root: Path, classes: int) -> NetworkParts:
    library, _, model = params.model.partition(":")
    if library not in libraries.OPENERS:
        raise UserError(f"Unknown backbone.model '{params.model}'. {EXAMPLES}")
    checkpoint = _checkpoint(params, root)
    opened = libraries.OPENERS[library](model, root, not checkpoint)
    network = opened.network.eval().requires_grad_(False)
    try:
        preprocess = preprocessing.describe(opened.transform)
        if params.view == "whole":
            if "resize" not in preprocess:
                raise UserError(f"{params.model} has a preprocessing of its own kind. Set backbone.view to auto.")
            preprocess["resize"] = preprocess["crop"]
        pixels = packed.trial_pixels(preprocessing.rebuilt(preprocess, opened.transform))
        last, width = layers.last_run(network, pixels.clone()) or ("", 0)
        if not (last.partition(".")[0] in _HEADS or opened.classifies or (library == "python" and width == classes)):
            last = ""
        trained = (
            checkpoints.load_into(network, checkpoint, last)
            if checkpoint
            else library != "timm" or timm_classifies(model)
        )
        before = not params.layer and bool(last)
        place = layers.locate(network, params.layer or last, before, params.pool, pixels)
        parts = {"features": LayerTap(network, place)}
        features = parts["features"](pixels.clone())
    except CbmflowError:
        raise
    except Exception as error:  # the network's own code may raise anything
        raise UserError(
            f"backbone.model '{params.model}' fails on a batch of images: {describe(error)[:300]}. Check that it takes "
            "(images, 3, height, width), of the size that its preprocessing gives."
        ) from None
    if not features.isfinite().all() or (features == features[0]).all():
        raise UserError(
            f"{params.model} gives the same features, or NaN, for different images. Check backbone.checkpoint and "
            "backbone.layer."
        )
    if last and trained:
        parts["classifier"] = LayerTap(network, Place())
    return NetworkParts(parts, preprocess, pixels, opened.source)


def _where(place: Place) -> str:
    return f"before {place.layer}" if place.before else place.layer or "pooled"


@torch.no_grad()
def pack(params: BackboneParams, root: Path, classes: int) -> tuple[EncoderSpec, bytes]:
    prepared, (library, _, model) = prepare(params, root, classes), params.model.partition(":")
    features = prepared.parts["features"]
    try:
        data = packed.as_graphs(prepared.parts, prepared.preprocess)
    except Untraceable as error:
        if library != "python":
            raise UserError(
                f"Cannot record {params.model} ({error}). Build it in a function, and use python:module:factory."
            ) from None
        log.warning("Cannot record %s (%s), so its models need its code, and cannot be exported.", params.model, error)
        data = packed.as_code(prepared.parts, prepared.pixels, prepared.source)
    log.info("  %d features, read at: %s", features(prepared.pixels).shape[1], _where(features.place))
    # Neither a local folder nor the digest of a factory's file may go in: a move or a comment would make a new model.
    revision = prepared.source if library != "python" else ""
    parts = params.model, library, "", model if revision else "", revision, PACKED, sha256(data)
    return EncoderSpec(*parts, prepared.preprocess, _where(features.place)), data
