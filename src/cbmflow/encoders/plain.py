"""Run a network through PyTorch: on a GPU, or on a CPU when it does not convert."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from cbmflow.errors import CbmflowError
from cbmflow.logs import log

_MPS_SHORTAGES = ("MPS backend out of memory", "Invalid buffer size")


def exact_convolutions() -> AbstractContextManager[None]:
    """cuDNN otherwise rounds them to TF32, and chooses among methods that differ in their results."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _is_out_of_memory(error: RuntimeError) -> bool:
    """MPS has no class of error for it, and other words for a single tensor that is too large."""
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith(_MPS_SHORTAGES)


class TorchRuntime:
    """`network` takes a batch of byte images."""

    full_load = 1

    def __init__(self, network: torch.nn.Module, device: torch.device, half: bool) -> None:
        self._network = network
        self._compiled: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._device, self.precision = device, "fp16" if half else "fp32"
        # On a CPU, one batch of a large network should still take only seconds.
        small = sum(p.numel() for p in network.parameters()) < 150e6
        self.batch_size = {"cpu": 16 if small else 4, "cuda": 256}.get(device.type, 64)

    def compile(self) -> None:
        if self._device.type == "cuda" and self._compiled is None:
            self._compiled = torch.compile(self._network, dynamic=False)

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        batches, done = [], 0
        while done < len(views):
            some = views[done : done + self.batch_size]
            try:
                batches.append(self._run(some))
                done += len(some)
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                if len(some) == 1:
                    other = "choose a smaller backbone"
                    if self._device.type == "cuda":
                        other = "use the CPU by setting CUDA_VISIBLE_DEVICES to nothing"
                    raise CbmflowError(f"The GPU has no memory for even one image. Free some, or {other}.") from None
                self.batch_size = len(some) // 2
        return np.concatenate(batches)

    @torch.inference_mode()
    def _run(self, views: Sequence[np.ndarray]) -> np.ndarray:
        staged = torch.empty((len(views), *views[0].shape), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack(views, out=staged.numpy())
        pixels = staged.to(self._device, non_blocking=staged.is_pinned())
        with exact_convolutions(), torch.autocast(self._device.type, torch.float16, enabled=self.precision == "fp16"):
            if self._compiled and len(views) == self.batch_size:
                try:
                    return self._compiled(pixels).float().cpu().numpy()
                except torch._dynamo.exc.TorchDynamoException as error:
                    log.info("Going on without compiling the network: %s", str(error).partition("\n")[0])
                    self._compiled = self._network
            return self._network(pixels).float().cpu().numpy()
