"""Graphs that round as a right GPU engine may, written apart from the rounding by which convert sets its limits."""

import numpy as np
import onnx_ir as ir

from edgekit import graphs

_PRODUCTS_A_STEP = 16  # a tensor core adds this many products to its accumulator at once


def with_tf32(model):
    """Convolutions and matrix products read their operands with 10 bits of mantissa."""
    editable = graphs.edit(model)
    for node in list(editable.graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            for index, value in enumerate(node.inputs[:2]):
                scaled = _add(editable.graph, "Mul", value, np.float32(2**13 + 1))
                rounded = _add(editable.graph, "Sub", scaled, _add(editable.graph, "Sub", scaled, value))
                node.replace_input_with(index, rounded)
    return graphs.finish(editable)


def with_half_accumulation(model):
    """Each dense Conv of a graph with FP32 types sums a few channels at a time, and rounds each sum to FP16."""
    editable = graphs.edit(model)
    graph = editable.graph
    for node in list(graph):
        if node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
            continue
        kernel, bias, total = graphs.operand(node, 1), graphs.operand(node, 2), None
        if kernel is None:
            continue
        step = max(1, round(_PRODUCTS_A_STEP / kernel[0, 0].size))
        for start in range(0, kernel.shape[1], step):
            channels = _add(graph, "Slice", node.inputs[0], [start], [start + step], [1])
            part = _add(graph, "Conv", channels, kernel[:, start : start + step], **graphs.attributes_of(node))
            total = part if total is None else _add(graph, "Add", total, part)
            total = _add(graph, "Cast", _add(graph, "Cast", total, to=10), to=1)
        if bias is not None:
            total = _add(graph, "Add", total, bias.reshape(-1, *[1] * (kernel.ndim - 2)))
        graphs.replace_value(node.outputs[0], total)
    return graphs.finish(editable)


def _add(graph, op_type, *inputs, **attributes):
    name = f"rounding{len(graph)}"
    values = [
        one if isinstance(one, ir.Value) else graphs.add_constant(graph, f"{name}.{index}", np.asarray(one))
        for index, one in enumerate(inputs)
    ]
    return graphs.add_node(graph, name, op_type, values, **attributes)
