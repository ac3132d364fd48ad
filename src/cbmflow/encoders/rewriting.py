"""Changes that make an OpenVINO model quicker. They use no images, so they are the same on every machine."""

import math
from typing import Any

import numpy as np
import openvino.opset13 as ops

_ELEMENTWISE = ("Add", "Multiply", "Gelu", "Swish", "Sigmoid")
_LEAST_SHARE = 0.5


def _constant(node: Any, number: int) -> np.ndarray | None:
    source = node.input_value(number).get_node()
    return source.data if source.get_type_name() == "Constant" else None


def _values(node: Any, number: int) -> list[int]:
    return [] if (values := _constant(node, number)) is None else values.ravel().tolist()


def _linear_weights(node: Any) -> np.ndarray | None:
    """(outputs, inputs), if the node is a linear layer."""
    if node.get_type_name() != "MatMul" or node.get_transpose_a() or not node.get_transpose_b():
        return None
    weights = _constant(node, 1)
    return weights if weights is not None and weights.ndim == 2 else None


def round_to_int8(model: Any) -> None:
    """Give each row of each linear layer 256 levels. OpenVINO then rounds the layer's inputs too, as they come."""
    nodes = model.get_ordered_ops()
    layers = [(node, weights) for node in nodes if (weights := _linear_weights(node)) is not None]
    total = sum(math.prod(node.shape) for node in nodes if node.get_type_name() == "Constant")
    if sum(weights.size for _, weights in layers) < _LEAST_SHARE * total:
        raise ValueError("most of its weights are not in linear layers")
    for node, weights in layers:
        low, high = weights.min(axis=1, keepdims=True).clip(max=0), weights.max(axis=1, keepdims=True).clip(min=0)
        step = np.maximum((high - low) / 255, np.finfo(np.float32).tiny)
        zero = (-low / step).round()
        levels = (weights / step + zero).round().clip(0, 255)
        levels, zero = (ops.convert(ops.constant(values.astype(np.uint8)), "f32") for values in (levels, zero))
        node.input(1).replace_source_output(ops.multiply(ops.subtract(levels, zero), ops.constant(step)).output(0))


def _treats_tokens_apart(node: Any) -> bool:
    if node.get_type_name() == "MVN":
        return _values(node, 1) in ([-1], [2])
    return node.get_type_name() in _ELEMENTWISE or _linear_weights(node) is not None


def _has_tokens(output: Any) -> bool:
    shape = output.get_partial_shape()
    return shape.is_static and len(shape) == 3 and shape.to_shape()[1] > 1


def _takes_the_first_token(node: Any) -> bool:
    if node.get_type_name() != "Gather" or not _has_tokens(node.input_value(0)):
        return False
    return _values(node, 1) == [0] and _values(node, 2) == [1]


def drop_unread_tokens(model: Any) -> None:
    """Where only the class token is read, the layers after the last attention need not work on the others."""
    narrowed: dict[int, Any] = {}
    for node in reversed(model.get_ordered_ops()):
        if _treats_tokens_apart(node) and _has_tokens(node.output(0)):
            readers = [target.get_node() for target in node.output(0).get_target_inputs()]
            if all(reader.get_instance_id() in narrowed or _takes_the_first_token(reader) for reader in readers):
                narrowed[node.get_instance_id()] = node
    for node in narrowed.values():
        for target in node.inputs():
            source = target.get_source_output()
            if _has_tokens(source) and source.get_node().get_instance_id() not in narrowed:
                target.replace_source_output(ops.gather(source, [0], 1).output(0))
    model.validate_nodes_and_infer_types()
