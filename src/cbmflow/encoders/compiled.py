"""An encoder that this machine has compiled before. Opening it takes neither PyTorch nor the weights' own library."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cbmflow import files
from cbmflow.encoders import cpu, geometry
from cbmflow.encoders.embedder import Embedder
from cbmflow.encoders.spec import EncoderSpec

FORMAT = 1
_LIBRARIES = ("torch", "torchvision", "open_clip_torch", "timm")


class CompiledEncoder(Embedder):
    """It gives the same bits as the `Encoder` that left the note."""

    def __init__(self, spec: EncoderSpec, runtime: cpu.CpuRuntime, view: dict[str, Any]) -> None:
        self.spec, self._runtime, self._view, self._side = spec, runtime, view, max(view["crop"])

    def runtime(self) -> cpu.CpuRuntime:
        return self._runtime

    def _crop(self, image: Image.Image) -> np.ndarray:
        return np.asarray(geometry.fitted(self._view, image))


def _note(spec: EncoderSpec) -> Path:
    """Only PyTorch can tell whether a GPU works, so a note holds while nothing that bears on that has changed."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES"), Path("/dev/nvidiactl").exists()
    versions = list(map(metadata.version, _LIBRARIES))
    key = files.digest(FORMAT, spec.plain.fingerprint, spec.precision, cpu.machine(), gpu, versions)
    return cpu.cache_folder().with_name("encoders") / f"{key[:24]}.json"


def leave_note(spec: EncoderSpec, crop: Callable[[Image.Image], np.ndarray], resizes: Sequence[Any]) -> None:
    """Once the spec's own weights are compiled and checked at its precision. `crop` may resize to any of `resizes`."""
    wanted = list(map(crop, geometry.trial_images()))
    for size, interpolation, offset in product(resizes, geometry.INTERPOLATIONS, geometry.OFFSETS):
        view = {"resize": size, "crop": wanted[0].shape[:2], "interpolation": interpolation, "offset": offset}
        made = (geometry.fitted(view, image) for image in geometry.trial_images())
        if all(map(np.array_equal, map(np.asarray, made), wanted)):
            with suppress(OSError):  # a full or read-only disk only costs the next start a few seconds
                crc = zlib.crc32(cpu.blob_of(spec.plain.fingerprint, spec.precision))
                files.write(_note(spec), files.json_bytes({"view": view, "crc": crc}))
            return


def open_compiled(spec: EncoderSpec) -> CompiledEncoder | None:
    """None without a note, or if the compiled model is no longer the one that was checked."""
    with suppress(OSError, ValueError, KeyError, RuntimeError):
        note = json.loads(_note(spec).read_bytes())
        if zlib.crc32(blob := cpu.blob_of(spec.plain.fingerprint, spec.precision)) == note["crc"]:
            return CompiledEncoder(spec, cpu.imported(blob, spec.precision), note["view"])
    return None
