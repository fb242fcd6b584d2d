"""A copy of a network that rounds more coarsely than any right engine, and so shows how far one can stray."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler import legacy
from edgekit.compiler.network import Network

_FLOAT32_BITS = 23
_ROUNDED_INPUTS = {"Conv": 2, "ConvTranspose": 2, "Einsum": 2, "Gemm": 2, "MatMul": 2, "QuantizeLinear": 1}


def with_coarse_rounding(network: Network, mantissa_bits: int) -> Network:
    """Rounds the float operands of convolutions and matrix products, and activations that are about to be quantized."""
    model, splitter = legacy.edit(network.proto), np.float32(2 ** (_FLOAT32_BITS - mantissa_bits) + 1)
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        for index, value in enumerate(node.inputs[: _ROUNDED_INPUTS.get(node.op_type, 0)]):
            if value and value.dtype == ir.DataType.FLOAT and not _is_exact(node, value):
                if value not in rounded:
                    rounded[value] = _rounded(model.graph, value, splitter)
                node.replace_input_with(index, rounded[value])
    return replace(network, model=legacy.finish(model))


def _is_exact(node: ir.Node, value: ir.Value) -> bool:
    """Every engine quantizes a weight to the same integer, and multiplies integers exactly."""
    if node.op_type == "QuantizeLinear":
        return graphs.constant(value) is not None
    return (producer := value.producer()) is not None and producer.op_type == "DequantizeLinear"


def _rounded(graph: ir.Graph, value: ir.Value, splitter: np.float32) -> ir.Value:
    """By Veltkamp's splitting, which needs only arithmetic and so works in any opset and at any magnitude."""
    name = f"{value.name}.coarse"
    weights: Any = graphs.constant(value)
    if weights is not None:
        scaled_weights = weights * splitter
        return graphs.add_constant(graph, name, scaled_weights - (scaled_weights - weights))
    factor = graphs.add_constant(graph, f"{name}.splitter", np.array(splitter))
    scaled = graphs.add_node(graph, f"{name}.scaled", "Mul", [value, factor])
    return graphs.add_node(graph, name, "Sub", [scaled, graphs.add_node(graph, f"{name}.rest", "Sub", [scaled, value])])
