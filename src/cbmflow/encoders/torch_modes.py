"""Contexts in which PyTorch spares some work, for networks that run too briefly to repay compiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cbmflow.devices import HAS_ONE_DNN

_INITIALISERS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")


class WithoutRandomWeights(TorchFunctionMode):
    """For building a network all of whose weights are then loaded. Drawing them first takes ten times as long."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _INITIALISERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


class QuickLinearLayers(TorchFunctionMode):
    """Still in fp32, but through oneDNN: on AMD processors PyTorch's default, MKL, has half its speed."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if HAS_ONE_DNN and function is torch.nn.functional.linear and len(args) == 3:
            rows, weight, bias = args
            if rows.is_cpu and rows.dtype == torch.float32:
                return torch.ops.mkldnn._linear_pointwise(rows, weight.contiguous(), bias, "none", [], "")
        return function(*args, **(kwargs or {}))
