"""Models that come with their own quantization. Valid Q/DQ is kept, and what TensorRT cannot take is refused."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs
from edgekit.errors import ModelError, option


def check_quantization(model: ir.Model) -> bool:
    """Tell whether a model has Q/DQ pairs of its own.

    Raises:
        ModelError: It has pairs that TensorRT cannot take.
    """
    if not any(node.op_type in graphs.QDQ for node in model.graph):
        return False
    for node in graphs.edit(model).graph:
        if node.op_type in graphs.QDQ and not _is_bias(node):
            _check_node(node)
    return True


def for_tensorrt(model: ir.Model) -> ir.Model:
    """Return a copy with INT32 biases as floats, and with every axis stated, since TensorRT's default is not ONNX's."""
    editable = graphs.edit(model)
    for node in list(editable.graph):
        if _is_bias(node):
            steps, scales, zero = (_constant(node, index) for index in range(3))
            assert steps is not None
            assert scales is not None
            bias = ((steps - (0 if zero is None else zero)) * scales).astype(scales.dtype)
            node.outputs[0].replace_all_uses_with(graphs.add_constant(editable.graph, f"{node.name}/float", bias))
        elif node.op_type in graphs.QDQ:
            node.attributes["axis"] = ir.AttrInt64("axis", _axis(node) if _per_channel(node) else 0)
    return graphs.finish(editable)


def without_activation_qdq(model: ir.Model) -> ir.Model:
    """Return a copy in which no activation is rounded, which stands for the float model. Weights stay rounded."""
    editable = graphs.edit(model)
    graph = editable.graph
    varying = graphs.downstream(graph, (str(value.name) for value in graphs.model_inputs(editable)))
    for node in list(graph):
        rounding = node.inputs[0].producer() if node.op_type == "DequantizeLinear" and node.inputs[0] else None
        if rounding and rounding.op_type == "QuantizeLinear" and node.outputs[0].name in varying:
            # The result keeps its name, since it may be one of the graph's outputs.
            node.op_type = "Identity"
            node.attributes.clear()
            node.replace_input_with(0, rounding.inputs[0])
            node.resize_inputs(1)
    return graphs.finish(editable)


def _check_node(node: ir.Node) -> None:
    where = f"its {node.op_type} {node.name or node.outputs[0].name}"
    scales, zero = _constant(node, 1), _constant(node, 2)
    has_zero = len(node.inputs) > 2 and node.inputs[2] is not None
    if node.domain:
        raise _refusal(f"{where} is from the domain {node.domain}")
    if scales is None or not (np.isfinite(scales) & (scales > 0)).all():
        raise _refusal(f"{where} has a scale that is not a positive constant")
    if has_zero and (zero is None or zero.any()):
        raise _refusal(f"{where} is asymmetric: its zero point is not 0")
    steps = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    if steps is not None and steps.dtype not in (None, ir.DataType.INT8):
        raise _refusal(f"{where} works in {steps.dtype}, not in signed INT8")
    if node.op_type == "DequantizeLinear" and _per_channel(node):
        for reader, index in node.outputs[0].uses():
            wanted = {"Conv": 0, "ConvTranspose": 1}.get(reader.op_type)
            if wanted is not None and (index != 1 or _axis(node) != wanted):
                raise _refusal(f"{where} has a scale for each channel of something other than the weights' outputs")


def _is_bias(node: ir.Node) -> bool:
    if node.op_type != "DequantizeLinear" or _constant(node, 1) is None:
        return False
    steps = _constant(node, 0)
    return steps is not None and steps.dtype == np.int32 and steps.ndim <= 1


def _per_channel(node: ir.Node) -> bool:
    scales = _constant(node, 1)
    return scales is not None and scales.size > 1


def _axis(node: ir.Node) -> int:
    axis, shape = node.attributes.get_int("axis", 1), graphs.sizes(node.inputs[0])
    return axis % len(shape) if shape else axis


def _constant(node: ir.Node, index: int) -> NDArray[Any] | None:
    """Return a constant input, looking through the Identity and Cast nodes with which PyTorch exports them."""
    value = node.inputs[index] if index < len(node.inputs) else None
    producer = value.producer() if value else None
    if producer and producer.op_type in ("Identity", "Cast"):
        return _constant(producer, 0)
    return graphs.constant(value)


def _refusal(cause: str) -> ModelError:
    return ModelError(
        f"The model is already quantized in a way that TensorRT cannot take: {cause}. Convert the float model with"
        f" {option('precision', 'int8')}, or export symmetric, signed INT8 Q/DQ pairs."
    )
