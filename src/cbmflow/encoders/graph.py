"""A network as data: a list of PyTorch's own operations in JSON, and the tensors that they read.

Running one imports nothing and executes nothing else, so it needs neither the network's code nor trust in its maker.
"""

import io
import logging
import operator
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Steps = list[dict[str, Any]]
"""Each is the ``input``, a named ``tensor``, or an ``op`` on earlier steps. The last one is the output."""

_ARITHMETIC = {name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg")}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
# A recording drops a `contiguous()` that had nothing to do, though another device may lay the tensor out otherwise.
_ANY_LAYOUT = {"aten.view.default": "aten.reshape.default", "aten.view_as.default": "aten.reshape_as.default"}


class Untraceable(Exception):
    pass


@cache
def _operation(name: str) -> Callable[..., Any]:
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
    space, _, rest = _ANY_LAYOUT.get(name, name).partition(".")
    op = getattr(getattr(torch.ops.aten, rest.partition(".")[0], None), rest.partition(".")[2], None)
    if space != "aten" or not isinstance(op, torch._ops.OpOverload) or "filename" in str(op._schema):
        raise Untraceable(f"it uses {name}, which is not one of PyTorch's tensor operations")
    return op


def _encoded(value: Any, places: Mapping[Any, int]) -> Any:
    if isinstance(value, torch.fx.Node):
        return {"step": places[value]}
    if isinstance(value, list | tuple):
        return [_encoded(part, places) for part in value]
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise Untraceable(f"it passes a {type(value).__name__} to an operation")


def _decoded(value: Any, results: Mapping[int, Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decoded(part, results, device) for part in value]
    if not isinstance(value, dict):
        return value
    if "step" in value:
        return results[value["step"]]
    if "device" in value:
        return device
    if not isinstance(named := vars(torch).get(value["torch"]), _NAMED):
        raise ValueError(f"torch has no type or layout {value['torch']!r}")
    return named


def trace(network: torch.nn.Module, pixels: torch.Tensor, tensors: dict[str, torch.Tensor]) -> Steps:
    """The steps of `network`, for any batch size. What they read joins `tensors`. `pixels` holds three images."""
    logging.disable(logging.CRITICAL)  # a failure is logged, and printed, at length
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program = torch.export.export(network, (pixels[:2].clone(),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
            steps = _steps(program, tensors)
            graph = Graph(steps, tensors)
            for some in (pixels, pixels[2:]):
                expected = network(some.clone())
                if not torch.allclose(graph(some.clone()), expected, atol=1e-4 * float(expected.abs().max())):
                    raise Untraceable("its recorded steps compute other values")
    except Exception as error:  # tracing runs the network's own code, which may raise anything
        raise Untraceable(str(error).strip().partition("\n")[0][:200]) from None
    finally:
        logging.disable(logging.NOTSET)
    return steps


def _steps(program: torch.export.ExportedProgram, tensors: dict[str, torch.Tensor]) -> Steps:
    held = {**program.state_dict, **program.constants}
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    steps: Steps = []
    places: dict[torch.fx.Node, int] = {}
    nodes = list(program.graph.nodes)
    nodes = nodes[: nodes.index(nodes[-1].all_input_nodes[-1]) + 1]  # the layers after the output's need not run
    read = {source for node in nodes for source in node.all_input_nodes}
    for node in nodes:
        if node.op != "placeholder":
            name = node.target.__name__ if node.target in _ARITHMETIC.values() else str(node.target)
            if "assert" in name or (node not in read and node is not nodes[-1] and not name.startswith("aten.")):
                continue
            options = {key: _encoded(value, places) for key, value in node.kwargs.items()}
            steps.append({"op": name, "args": _encoded(node.args, places), "kwargs": options})
        elif (name := names[node.name] or "") and node in read:
            tensor = torch.as_tensor(held[name]).detach()
            while name in tensors and not torch.equal(tensors[name], tensor):  # another trace's constant
                name += "'"
            tensors.setdefault(name, tensor.clone(memory_format=torch.contiguous_format))
            steps.append({"tensor": name})
        elif not name:
            steps.append({"input": True})
        places[node] = len(steps) - 1
    return steps


class Graph(torch.nn.Module):
    def __init__(self, steps: Steps, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.steps = steps
        self.tensors = torch.nn.ParameterDict(
            {str(n): torch.nn.Parameter(tensors[s["tensor"]], False) for n, s in enumerate(steps) if "tensor" in s}
        )
        for name in {step["op"] for step in steps if "op" in step}:
            _operation(name)
        last_use = {
            part["step"]: number
            for number, step in enumerate(steps)
            for part in tree_leaves([step.get("args"), *step.get("kwargs", {}).values()], lambda v: isinstance(v, dict))
            if isinstance(part, dict) and "step" in part
        }
        self._spent: list[list[int]] = [[] for _ in steps]
        for earlier, number in last_use.items():
            self._spent[number].append(earlier)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        results: dict[int, Any] = {}
        for number, step in enumerate(self.steps):
            if "op" in step:
                options = {key: _decoded(value, results, pixels.device) for key, value in step["kwargs"].items()}
                results[number] = _operation(step["op"])(*_decoded(step["args"], results, pixels.device), **options)
            else:
                results[number] = self.tensors[str(number)] if "tensor" in step else pixels
            for earlier in self._spent[number]:
                del results[earlier]
        return results[len(self.steps) - 1]
