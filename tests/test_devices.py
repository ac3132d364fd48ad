"""Accelerators that are there and do not work, as PyTorch reports them."""

import numpy as np
import pytest
import torch

from cbmflow import SparseHead, devices
from cbmflow.encoders.plain import TorchRuntime
from cbmflow.errors import CbmflowError
from cbmflow.logs import log


@pytest.fixture
def old_gpu(monkeypatch):
    ones = torch.ones

    def without_kernels(*shape, device=None, **options):
        if device == "cuda":
            raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nMore")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", without_kernels)
    devices.has_cuda.cache_clear()
    yield
    devices.has_cuda.cache_clear()


@pytest.mark.usefixtures("old_gpu")
def test_a_gpu_without_kernels_gives_way_to_the_cpu(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warning", lambda text, *values: said.append(text % values))
    assert devices.best_device() == "cpu"
    labels = np.arange(60) % 3
    rows = np.random.default_rng(0).normal(size=(60, 6)) + 5 * np.eye(3, 6)[labels]
    assert SparseHead(nec=2).fit(rows, labels).score(rows, labels) > 0.9
    assert len(said) == 1 and "no kernel image" in said[0] and "More" not in said[0]


class Cramped(torch.nn.Module):
    def __init__(self, room, message):
        super().__init__()
        self.room, self.message = room, message

    def forward(self, views):
        if len(views) > self.room:
            raise RuntimeError(self.message)
        return views.flatten(1).float()


def run(room, message):
    views = list(np.arange(5, dtype=np.uint8).reshape(5, 1, 1, 1))
    return TorchRuntime(Cramped(room, message), torch.device("cpu"), half=False)(views)


@pytest.mark.parametrize("message", ["MPS backend out of memory (MPS allocated: 9 GB)", "Invalid buffer size: 9 GB"])
def test_the_batch_halves_when_mps_lacks_memory(message):
    assert run(1, message).ravel().tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(CbmflowError, match="no memory for even one image"):
        run(0, message)


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        run(1, "mat1 and mat2 shapes cannot be multiplied")
