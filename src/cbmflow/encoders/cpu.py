"""Run a network on the CPU through OpenVINO."""

import threading
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from cbmflow import files
from cbmflow.logs import log

# Every batch is padded to this size, so that an image's embedding does not depend on its company.
_BATCH = 4
_RECIPE = 2
"""Raise this when a network is compiled in another way."""
_PRECISIONS = {
    "fp32": {"INFERENCE_PRECISION_HINT": "f32"},
    "bf16": {"INFERENCE_PRECISION_HINT": "bf16"},
    "int8": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"},
}
_LEAST_COSINE = {"fp32": 0.9999, "bf16": 0.9, "int8": 0.9}


@cache
def _core() -> Any:
    import openvino

    return openvino.Core()


def has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def has_int8() -> bool:
    """OpenVINO offers int8 on any CPU, but without these instructions it is slower than fp32."""
    import torch

    return any(torch.cpu.get_capabilities().get(name) for name in ("avx_vnni", "avx512_vnni"))


def machine() -> list[Any]:
    """Machines that share a cache folder differ in this, if they run a network in different ways."""
    return [_core().get_property("CPU", "FULL_DEVICE_NAME"), has_bf16()]


def cache_folder() -> Path:
    return user_cache_path("cbmflow") / "compiled"


class CpuRuntime:
    def __init__(self, compiled: Any, precision: str, batch: int, memory: Any = None) -> None:
        """`memory` is what the weights of `compiled` lie in, if it does not own them."""
        self.precision, self._batch, self._memory = precision, batch, memory
        # Not an AsyncInferQueue: freeing one holds the GIL, and can wait for ever on a callback that needs it.
        streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._requests = [compiled.create_infer_request() for _ in range(2 * streams)]
        self._lock = threading.Lock()
        self.batch_size, self.full_load = 4 * batch * streams, batch * streams

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        padded = np.stack([*views, *[views[0]] * (-len(views) % self._batch)])
        running, features = deque[Any](), []

        def collect() -> None:
            (request := running.popleft()).wait()
            features.append(request.get_output_tensor().data.copy())

        with self._lock:
            for request, batch in zip(cycle(self._requests), np.split(padded, len(padded) // self._batch)):
                if len(running) == len(self._requests):
                    collect()
                request.wait()  # an interrupt may have left it busy
                request.start_async([batch])
                running.append(request)
            while running:
                collect()
        return np.concatenate(features)[: len(views)]


def _settings(precision: str, batch: int) -> dict[str, Any]:
    return {
        **_PRECISIONS[precision],
        "PERFORMANCE_HINT": "THROUGHPUT" if batch > 1 else "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }


def _path(key: str, precision: str, batch: int) -> Path:
    import openvino

    made_with = files.digest(_RECIPE, openvino.__version__, machine(), _settings(precision, batch), batch)
    return cache_folder() / f"{key}-{made_with[:12]}.blob"


def blob_of(key: str, precision: str, batch: int = _BATCH) -> memoryview:
    """A compiled model that is on disk. Such a file is only ever replaced, so it is safe to map."""
    return np.memmap(_path(key, precision, batch), mode="c").data


def imported(blob: memoryview, precision: str, batch: int = _BATCH) -> CpuRuntime:
    import openvino

    mapped = openvino.Tensor(np.asarray(blob), shared_memory=True)
    return CpuRuntime(_core().import_model(mapped, "CPU", _settings(precision, batch)), precision, batch, mapped)


def compile_network(network: Any, view: np.ndarray, precision: str, key: str, batch: int = _BATCH) -> CpuRuntime | None:
    """`network` takes a batch of byte images like `view`. None if it does not convert, or then computes other values.

    The compiled model is kept on disk under `key`, which must stand for the network.
    """
    import openvino
    import torch

    from cbmflow.encoders import rewriting

    trial = torch.from_numpy(np.stack([view, 255 - view.transpose(1, 0, 2).reshape(view.shape)]))
    with torch.no_grad():
        expected = network(trial)

    def checked(runtime: CpuRuntime) -> CpuRuntime:
        cosine = torch.cosine_similarity(torch.from_numpy(runtime(list(trial.numpy()))), expected).min()
        if not cosine >= _LEAST_COSINE[runtime.precision]:
            raise RuntimeError(f"its output has a cosine of only {cosine:.4f} to PyTorch's")
        return runtime

    with suppress(OSError, ValueError, RuntimeError):  # not there yet, or damaged
        return checked(imported(blob_of(key, precision, batch), precision, batch))
    try:
        with warnings.catch_warnings(action="ignore"):
            example = trial.flip(1).repeat(batch, 1, 1, 1)[:batch]  # not the trial, which a trace could memorise
            traced = torch.jit.trace(network, example, check_trace=False)
            model = openvino.convert_model(traced, example_input=example, input=[list(example.shape)])
        rewriting.drop_unread_tokens(model)
        for each in dict.fromkeys(["fp32", precision]):  # rounding would hide a faulty conversion
            if each == "int8":
                rewriting.round_to_int8(model)
            compiled = _core().compile_model(model, "CPU", _settings(each, batch))
            runtime = checked(CpuRuntime(compiled, each, batch))
    except Exception as error:  # tracing runs the network's own code, which may raise anything
        log.info("OpenVINO cannot run this network in %s: %s", precision, str(error).strip().partition("\n")[0])
        return None
    with suppress(OSError):  # a full or read-only disk only costs the next start a few seconds
        files.write(_path(key, precision, batch), compiled.export_model().getvalue())
    return runtime
