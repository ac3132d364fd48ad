"""Linear algebra on whichever device there is."""

from typing import Any

import numpy as np
import torch

from cbmflow.devices import HAS_ONE_DNN, has_cuda
from cbmflow.matrices import Matrix, spans

# MKL chooses each function's kernel at its first call. If several threads make that call, one may get an inexact kernel
# (pytorch/pytorch#188792), and the model would differ from run to run.
for _dtype in (torch.float32, torch.float64):
    torch.ones(1, dtype=_dtype, device="cpu").exp().log().sqrt()


def choose_device(name: str | None) -> torch.device:
    """CUDA when present. Apple's MPS has no float64, which the small solves need."""
    return torch.device(name or ("cuda" if has_cuda() else "cpu"))


def read(matrix: Matrix, rows: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A copy, which the caller may change."""
    return torch.tensor(np.ascontiguousarray(matrix[rows]), dtype=dtype, device=device)


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """``a @ b``, through oneDNN where that applies: on AMD processors PyTorch's default, MKL, has half its speed."""
    if HAS_ONE_DNN and a.is_cpu and a.dtype == torch.float32:
        weight = b.T if b.is_contiguous() else b.T.contiguous()
        return torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
    return a @ b


def covariance(a: Matrix, device: torch.device, b: Matrix | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean of `a`'s rows, and the covariance of its columns with those of `a` and then `b`, in float64."""
    count, width = a.shape
    origin, total, products = None, torch.zeros((), device=device).double(), torch.zeros((), device=device).double()
    for rows in spans(count):
        x = torch.cat([read(matrix, rows, device) for matrix in (a, b) if matrix is not None], dim=1)
        # Far from zero, float32 would lose the variance in the squares.
        origin = x.mean(0) if origin is None else origin
        x -= origin
        total = total + x.sum(0).double()
        products = products + product(x[:, :width].T.contiguous(), x).double()
    mean = total / count
    return (mean + torch.as_tensor(origin))[:width], products / count - mean[:width, None] * mean
