"""Frozen image encoders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from cbmflow import hub
from cbmflow.encoders.spec import EncoderSpec


class Encoder(torch.nn.Module):
    """A pretrained network up to its pooled features, with its own library's preprocessing.

    Preprocessing is in two parts. `view` resizes and crops to the pixels that the network sees, which explanations
    perturb and show; `normalise` turns views into its input.
    """

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        if spec.library == "open_clip":
            clip, transform = load_clip(spec)
            self.network = clip.visual
        else:
            self.network, transform = _load_timm(spec)
        *self._geometry, _to_tensor, normalise = transform.transforms
        self._mean, self._std = (torch.as_tensor(v).view(3, 1, 1) for v in (normalise.mean, normalise.std))
        self.requires_grad_(False).eval().to(hub.best_device())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def batch_size(self) -> int:
        """Small enough, on a CPU, that one batch of a large network still takes seconds."""
        if self.device.type != "cpu":
            return 64
        return 16 if sum(p.numel() for p in self.parameters()) < 150e6 else 4

    def train(self, mode: bool = True) -> "Encoder":
        """Stay in evaluation mode: batch statistics would make an embedding depend on its batch."""
        return super().train(False)

    def view(self, image: Image.Image) -> np.ndarray:
        """(height, width, 3) bytes."""
        for step in self._geometry:
            image = step(image)
        return np.asarray(image)

    def normalise(self, views: Sequence[np.ndarray]) -> torch.Tensor:
        pixels = torch.from_numpy(np.stack(views)).permute(0, 3, 1, 2).contiguous()
        return ((pixels.float() / 255 - self._mean) / self._std).to(self.device)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # cuDNN otherwise rounds convolutions to TF32, and the fingerprint says fp32.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            features = self.network(pixels)
        return features[0] if isinstance(features, tuple) else features

    @torch.inference_mode()
    def embed(self, views: Sequence[np.ndarray]) -> np.ndarray:
        """(views, features) float32."""
        size = self.batch_size
        batches = (self(self.normalise(views[i : i + size])).cpu() for i in range(0, len(views), size))
        return torch.cat(list(batches)).numpy()


_encoders: dict[str, Encoder] = {}


def shared_encoder(spec: EncoderSpec) -> Encoder:
    """This process's one copy of an encoder."""
    if spec.fingerprint not in _encoders:
        _encoders[spec.fingerprint] = Encoder(spec)
    return _encoders[spec.fingerprint]


def load_clip(spec: EncoderSpec) -> tuple[Any, Any]:
    """An open_clip model, both towers, and its image transform."""
    import open_clip
    from open_clip.transform import PreprocessCfg, image_transform_v2

    clip = open_clip.create_model(spec.architecture, str(spec.weights()), force_preprocess_cfg=spec.preprocess)
    return clip.eval(), image_transform_v2(PreprocessCfg(**clip.visual.preprocess_cfg), is_train=False)


def _load_timm(spec: EncoderSpec) -> tuple[Any, Any]:
    import timm

    local = {"file": str(spec.weights()), "custom_load": False}
    network = timm.create_model(spec.architecture, pretrained=True, num_classes=0, pretrained_cfg_overlay=local)
    return network, timm.data.create_transform(**spec.preprocess)
