"""Contexts in which PyTorch spares some work, for networks that run too briefly to repay compiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cbmflow.devices import HAS_ONE_DNN

# Not the tensors' own methods: `trunc_normal_` calls those until it likes what it draws.
_INITIALISERS = (torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_)


class WithoutRandomWeights(TorchFunctionMode):
    """For building a network all of whose weights are then loaded. Drawing them first takes several times as long."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _INITIALISERS:
            return kwargs["tensor"].detach().zero_()
        return function(*args, **(kwargs or {}))


class QuickLinearLayers(TorchFunctionMode):
    """Still in fp32, but through oneDNN: on AMD processors PyTorch's default, MKL, has half its speed."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if HAS_ONE_DNN and function is torch.nn.functional.linear and len(args) == 3:
            rows, weight, bias = args
            if rows.is_cpu and rows.dtype == torch.float32:
                return torch.ops.mkldnn._linear_pointwise(rows, weight.contiguous(), bias, "none", [], "")
        return function(*args, **(kwargs or {}))
