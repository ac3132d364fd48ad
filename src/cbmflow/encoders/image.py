"""Frozen image encoders."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from cbmflow import devices, hub
from cbmflow.data.decode import ImageSource
from cbmflow.encoders import compiled, cpu, preprocessing
from cbmflow.encoders.embedder import FEW, Embedder
from cbmflow.encoders.plain import TorchRuntime, exact_convolutions
from cbmflow.encoders.spec import CLASSIFIER, FROM_HUB, EncoderSpec, text_config
from cbmflow.encoders.torch_modes import QuickLinearLayers, WithoutRandomWeights
from cbmflow.errors import CbmflowError
from cbmflow.logs import log

COMPILE_FROM_IMAGES = 200_000
_LONE_CALLS = 2
"""A program that has asked about a few images this often will go on, and repay the seconds of compiling."""


def reduced_precisions(device: str | None = None) -> list[str]:
    """The precisions below fp32 that `device`, or else this machine's best one, runs quickly. The quickest is first."""
    device = device or devices.best_device()
    if device == "cpu":
        return [name for name, is_there in (("int8", cpu.has_int8()), ("bf16", cpu.has_bf16())) if is_there]
    return ["fp16"] if device == "cuda" else []


class _Standardise(torch.nn.Module):
    def __init__(self, mean: Any, deviation: Any) -> None:
        super().__init__()
        self.register_buffer("mean", torch.as_tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.as_tensor(deviation).view(3, 1, 1), persistent=False)

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        return (views.permute(0, 3, 1, 2).float() / 255 - self.get_buffer("mean")) / self.get_buffer("deviation")


class _Features(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # Views lie with their channels last, and a network's `view` counts on the layout that it was trained with.
        features = self.network(pixels.contiguous())
        if isinstance(features, tuple):
            features = features[0]
        return features[None] if features.ndim == 1 else features  # `squeeze` takes a batch of one away too


class Encoder(torch.nn.Module, Embedder):
    """A pretrained network up to its pooled features, with its own library's preprocessing.

    Preprocessing is in two parts: `view` resizes and crops, and `normalise` turns views into the network's input.
    Calling the module runs PyTorch in fp32. `embed` uses the fastest runtime, at the spec's precision where this
    machine has it, and at fp32 elsewhere.
    """

    def __init__(self, spec: EncoderSpec, parts: tuple[torch.nn.Module, Any] | None = None) -> None:
        """`parts`, a network and its transform, stand in for the spec's weights."""
        super().__init__()
        self.spec = spec
        network, transform = parts or _load(spec)
        self.network = _Features(network)
        *self._geometry, _to_tensor, normalise = transform.transforms
        self.standardise = _Standardise(normalise.mean, normalise.std)
        self._trial = self._crop(Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 30).convert("RGB"))
        self._side = max(self._trial.shape)
        self._runtimes: dict[torch.device, cpu.CpuRuntime | TorchRuntime] = {}
        self._single: cpu.CpuRuntime | None = None
        self._lone_calls = 0
        self.requires_grad_(False).eval().to(devices.best_device())

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own runtimes."""
        return super().__getstate__() | {"_runtimes": {}, "_single": None, "_lone_calls": 0}

    @property
    def device(self) -> torch.device:
        return self.standardise.get_buffer("mean").device

    def runtime(self) -> cpu.CpuRuntime | TorchRuntime:
        if self.device not in self._runtimes:
            runtime = self._runtimes[self.device] = self._fastest()
            if runtime.precision != self.spec.precision:
                log.info("This machine runs %s in fp32, as it cannot in %s.", self.spec.name, self.spec.precision)
        return self._runtimes[self.device]

    def _fastest(self) -> cpu.CpuRuntime | TorchRuntime:
        network, precision = torch.nn.Sequential(self.standardise, self.network).eval(), self.spec.precision
        if precision not in reduced_precisions(self.device.type):
            precision = "fp32"
        for trial in dict.fromkeys([precision, "fp32"]) if self.device.type == "cpu" else ():
            if runtime := cpu.compile_network(network, self._trial, trial, self.spec.plain.fingerprint):
                return runtime
        return TorchRuntime(network, self.device, half=precision == "fp16")

    def expect(self, images: int) -> None:
        """Get ready for this many images. Compiling for a GPU takes a minute, which only many of them repay."""
        if isinstance(runtime := self.runtime(), TorchRuntime) and images >= COMPILE_FROM_IMAGES:
            runtime.compile()

    def expect_single_images(self) -> None:
        """On a CPU, a lone image costs as much as a padded batch. Compile for one too, if no result changes."""
        self._lone_calls = _LONE_CALLS
        if isinstance(runtime := self.runtime(), cpu.CpuRuntime) and not self._single:
            network, trials = torch.nn.Sequential(self.standardise, self.network).eval(), [self._trial, ~self._trial]
            single = cpu.compile_network(network, self._trial, runtime.precision, self.spec.plain.fingerprint, batch=1)
            self._single = single if single and np.array_equal(single(trials), runtime(trials)) else None

    def train(self, mode: bool = True) -> "Encoder":
        """Stay in evaluation mode: batch statistics would make an embedding depend on its batch."""
        return super().train(False)

    def _crop(self, image: Image.Image) -> np.ndarray:
        for step in self._geometry:
            image = step(image)
        return np.asarray(image)

    def normalise(self, views: Sequence[np.ndarray]) -> torch.Tensor:
        return self.standardise(torch.from_numpy(np.stack(views)).to(self.device)).contiguous()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        with exact_convolutions():
            return self.network(pixels)

    def _run(self, views: Sequence[np.ndarray]) -> np.ndarray:
        single = self._single if len(views) <= FEW and self.device.type == "cpu" else None
        features = (single or self.runtime())(views)
        for row in np.flatnonzero(~np.isfinite(features).all(axis=1)).tolist():  # fp16 can overflow
            features[row] = self(self.normalise([views[row]]))[0].cpu().numpy()
        return features

    def _note_lone_call(self) -> None:
        self._lone_calls += 1
        if self._lone_calls == _LONE_CALLS:
            self.expect_single_images()

    def leave_note(self) -> None:
        """So that later processes can do without PyTorch. Only for an encoder with the spec's own weights."""
        runtime = self.runtime()
        if not self.spec.is_packed and isinstance(runtime, cpu.CpuRuntime) and runtime.precision == self.spec.precision:
            compiled.leave_note(self.spec, self._crop, preprocessing.resizes_among(self._geometry))


_encoders: dict[str, Embedder] = {}
_loading = threading.Lock()


def shared_encoder(spec: EncoderSpec) -> Embedder:
    """This process's one copy of an encoder. Its precisions share the PyTorch network."""
    with _loading:  # a Dask worker may have several threads
        if spec.fingerprint not in _encoders:
            encoder: Embedder | None = compiled.open_compiled(spec) if devices.best_device() == "cpu" else None
            if not encoder:
                (encoder := Encoder(spec, _shared_parts(spec))).runtime()
                encoder.leave_note()
            _encoders[spec.fingerprint] = encoder
    return _encoders[spec.fingerprint]


@torch.inference_mode()
def embed_a_few(spec: EncoderSpec, sources: Sequence[ImageSource]) -> np.ndarray:
    """In plain PyTorch, as compiling would take longer than they do."""
    with _loading:
        encoder = Encoder(spec.plain, _shared_parts(spec))
    with QuickLinearLayers():
        return encoder(encoder.normalise([encoder.view(source) for source in sources])).cpu().numpy()


def computes_as_named(spec: EncoderSpec) -> bool:
    """Whether this machine runs the encoder at its spec's precision. Only trying tells that the network converts."""
    if spec.precision == "fp32":
        return True
    return spec.precision in reduced_precisions() and shared_encoder(spec).runtime().precision == spec.precision


def exact_encoder(spec: EncoderSpec) -> Embedder:
    """For embeddings that are to be stored under the spec's fingerprint, and so must have its precision."""
    if not computes_as_named(spec):
        raise CbmflowError(
            f"This machine cannot run {spec.name} in {spec.precision}. Set backbone.precision and teacher.precision "
            "to fp32."
        )
    return shared_encoder(spec)


_parts: dict[str, tuple[torch.nn.Module, Any]] = {}


def _shared_parts(spec: EncoderSpec) -> tuple[torch.nn.Module, Any]:
    if spec.plain.fingerprint not in _parts:
        _parts[spec.plain.fingerprint] = _load(spec)
    return _parts[spec.plain.fingerprint]


def load_clip(spec: EncoderSpec) -> tuple[Any, Any]:
    """An open_clip model, both towers, and its image transform."""
    import open_clip
    from open_clip.transform import PreprocessCfg, image_transform_v2

    weights, config = spec.weights(), text_config(spec)
    options: dict[str, Any] = {"force_preprocess_cfg": spec.preprocess}
    if tower := config.get("hf_model_name"):  # transformers would ask the hub for its description each time
        options["text_cfg"] = config | {
            "hf_model_name": str(hub.weights_file(tower, ["config.json"]).parent),
            "hf_model_pretrained": False,
        }
    with WithoutRandomWeights():
        if spec.architecture == FROM_HUB:
            clip = open_clip.create_model(f"local-dir:{weights.parent}", **options)
        else:
            clip = open_clip.create_model(spec.architecture, str(weights), **options)
    return clip.eval(), image_transform_v2(PreprocessCfg(**clip.visual.preprocess_cfg), is_train=False)


def _load(spec: EncoderSpec) -> tuple[torch.nn.Module, Any]:
    if spec.is_packed:
        from cbmflow.encoders.packed import unpack

        return unpack(spec)
    if spec.library == "open_clip":
        clip, transform = load_clip(spec)
        return clip.visual, transform

    import timm

    local = {"file": str(spec.weights()), "custom_load": False}
    headless = {} if spec.layer == CLASSIFIER else {"num_classes": 0}
    network = timm.create_model(spec.architecture, pretrained=True, pretrained_cfg_overlay=local, **headless)
    return network, timm.data.create_transform(**spec.preprocess)
