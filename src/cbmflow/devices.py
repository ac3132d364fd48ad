"""Which accelerator this machine can really use."""

import functools
import warnings

import torch

from cbmflow.logs import log

HAS_ONE_DNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@functools.cache
def has_cuda() -> bool:
    """PyTorch calls a GPU available even if it has no kernels for it, so one of each library's is tried."""
    if not torch.cuda.is_available():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 2, 2, device="cuda")
            (torch.nn.functional.conv2d(ones, ones) + ones @ ones).cpu()
    except RuntimeError as error:
        log.warning(
            "Using the CPU, as PyTorch %s cannot run on this GPU (%s). If the GPU is old, install a build for it.",
            torch.__version__,
            str(error).strip().partition("\n")[0],
        )
        return False
    return True


def best_device() -> str:
    """Where pretrained models run."""
    if has_cuda():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"
