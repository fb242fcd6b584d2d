"""Changing a graph's types to FP16, with a Cast wherever the two precisions meet."""

from collections.abc import Container

import numpy as np
import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler import fusion, legacy

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

_TYPED_BY_ATTRIBUTE = {"ConstantOfShape", "EyeLike", "RandomNormal", "RandomUniform", "RandomNormalLike"}


def float_inputs(node: ir.Node) -> list[int]:
    """The positions of the FP32 inputs that follow the node's precision."""
    return [index for index in _fp32_inputs(node) if index not in _always_fp32(node)]


def _fp32_inputs(node: ir.Node) -> list[int]:
    return [index for index, value in enumerate(node.inputs) if value is not None and value.dtype == FLOAT]


def _always_fp32(node: ir.Node) -> Container[int]:
    if node.domain:
        return fusion.float32_inputs(ir.serde.serialize_node(node))
    return (1, 2) if node.op_type == "Resize" else ()


def retype(source: onnx.ModelProto, kept: Container[str]) -> onnx.ModelProto:
    """Every node in FP16 but those whose first output is in `kept`, and those that have no FP16 form."""
    model = legacy.edit(source)
    graph, opset = model.graph, legacy.opset_of(source)
    halved = dict.fromkeys(node for node in graph if node.outputs[0].name not in kept and _has_half_form(node, opset))
    for node in halved:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            _round_scale(node)
    # Read before any type changes. Nodes inside a loop's body may read the outer graph's tensors too.
    wanted = [
        (node, index, HALF if node in halved and index not in _always_fp32(node) else FLOAT)
        for node in graph.all_nodes()
        for index in _fp32_inputs(node)
    ]
    for value in graph.inputs:
        if value.dtype == FLOAT and all(reader in halved for reader in graphs.readers(value)):
            value.type = ir.TensorType(HALF)
    for node in halved:
        for value in node.outputs:
            if value.dtype == FLOAT:
                value.type = ir.TensorType(HALF)
        if node.op_type == "Cast" and node.attributes["to"].as_int() == FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", HALF)

    converted: dict[ir.Value, ir.Value] = {}
    for node, index, dtype in wanted:
        read = node.inputs[index]
        if read is not None and read.dtype != dtype:
            if read not in converted:
                converted[read] = _convert(graph, read, dtype)
            node.replace_input_with(index, converted[read])
    return legacy.finish(model)


def _convert(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    name = f"{value.name}.{dtype.short_name()}"
    if (array := graphs.constant(value)) is None:
        return graphs.add_node(graph, name, "Cast", [value], to=int(dtype))
    with np.errstate(over="ignore"):
        return graphs.add_constant(graph, name, array.astype(dtype.numpy()))


def _has_half_form(node: ir.Node, opset: int) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if node.op_type in _TYPED_BY_ATTRIBUTE or any(value.dtype is None for value in values):
        return False
    if node.domain:
        return fusion.is_layer(ir.serde.serialize_node(node))
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in float_inputs(node)]
    return all("tensor(float16)" in parameter.types for parameter in formal)


def _round_scale(node: ir.Node) -> None:
    """Round a Q/DQ scale to FP16. A tiny one goes up, never to zero, and its integer weights are adjusted to it."""
    scale = graphs.operand(node, 1)
    if scale is None:
        return
    rounded = scale.astype(np.float16)
    coarse = (scale < np.finfo(np.float16).smallest_normal) & (rounded < scale)
    rounded = np.where(coarse, np.nextafter(rounded, np.float16(1)), rounded)
    graphs.set_operand(node, 1, rounded.astype(np.float32))
    weights = graphs.operand(node, 0)
    if node.op_type == "DequantizeLinear" and weights is not None:
        along_axis = [1] * weights.ndim
        if scale.size > 1:
            along_axis[node.attributes.get_int("axis", 1)] = -1
        graphs.set_operand(node, 0, np.rint(weights * (scale / rounded).reshape(along_axis)).astype(weights.dtype))
