"""Run a network on the CPU through OpenVINO."""

import io
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path

from cbmflow import files
from cbmflow.logs import log
from cbmflow.matrices import spans

# Every batch is padded to this size, so that an image's embedding does not depend on its company.
_BATCH = 8
_PRECISIONS = {"fp32": "f32", "bf16": "bf16"}
_LEAST_COSINE = {"fp32": 0.9999, "bf16": 0.9}


def has_bf16() -> bool:
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def cache_folder() -> Path:
    return user_cache_path("cbmflow") / "compiled"


class CpuRuntime:
    def __init__(self, compiled: Any, precision: str, batch: int) -> None:
        self.precision, self._batch = precision, batch
        # Not an AsyncInferQueue: freeing one holds the GIL, and can wait for ever on a callback that needs it.
        streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._requests = [compiled.create_infer_request() for _ in range(2 * streams)]
        self._lock = threading.Lock()
        self.batch_size = batch * len(self._requests)

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        padded = np.stack([*views, *[views[0]] * (-len(views) % self._batch)])
        batches, features = np.split(padded, len(padded) // self._batch), []
        with self._lock:
            for some in spans(len(batches), len(self._requests)):
                running = list(zip(self._requests, batches[some], strict=False))
                for request, batch in running:
                    request.wait()  # an interrupt may have left it busy
                    request.start_async([batch])
                for request, _ in running:
                    request.wait()
                    features.append(request.get_output_tensor().data.copy())
        return np.concatenate(features)[: len(views)]


def compile_network(
    network: torch.nn.Module, view: np.ndarray, precision: str, key: str, batch: int = _BATCH
) -> CpuRuntime | None:
    """`network` takes a batch of byte images like `view`. None if it does not convert, or then computes other values.

    The compiled model is kept on disk under `key`, which must stand for the network.
    """
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
        "PERFORMANCE_HINT": "THROUGHPUT" if batch > 1 else "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    machine = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    path = cache_folder() / f"{key}-{files.digest(openvino.__version__, machine, settings, batch)[:12]}.blob"
    trial = torch.from_numpy(np.stack([view, 255 - view.transpose(1, 0, 2).reshape(view.shape)]))
    with torch.no_grad():
        expected = network(trial)

    def checked(compiled: Any, precision: str) -> CpuRuntime:
        runtime = CpuRuntime(compiled, precision, batch)
        cosine = torch.cosine_similarity(torch.from_numpy(runtime(list(trial.numpy()))), expected).min()
        if not cosine >= _LEAST_COSINE[precision]:
            raise RuntimeError(f"its output has a cosine of only {cosine:.4f} to PyTorch's")
        return runtime

    with suppress(OSError, RuntimeError):  # not there yet, or damaged
        return checked(core.import_model(io.BytesIO(path.read_bytes()), "CPU", settings), precision)
    try:
        with warnings.catch_warnings(action="ignore"):
            example = trial.flip(1).repeat(batch, 1, 1, 1)[:batch]  # not the trial, which a trace could memorise
            traced = torch.jit.trace(network, example, check_trace=False)
            model = openvino.convert_model(traced, example_input=example, input=[list(example.shape)])
        if precision != "fp32":  # rounding would hide a faulty conversion
            checked(core.compile_model(model, "CPU", settings | {"INFERENCE_PRECISION_HINT": "f32"}), "fp32")
        compiled = core.compile_model(model, "CPU", settings)
        runtime = checked(compiled, precision)
    except Exception as error:  # tracing runs the network's own code, which may raise anything
        log.info("OpenVINO cannot run this network in %s: %s", precision, str(error).strip().partition("\n")[0])
        return None
    with suppress(OSError):  # a full or read-only disk only costs the next start a few seconds
        files.write(path, compiled.export_model().getvalue())
    return runtime
