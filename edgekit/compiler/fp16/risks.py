"""Deciding which nodes stay in FP32."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler import legacy
from edgekit.compiler.fp16.retyping import float_inputs
from edgekit.compiler.network import Network

_HEADROOM = 4  # for frames that were not measured
_LARGEST = float(np.finfo(np.float16).max) / _HEADROOM
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_LARGEST_EXACT_INTEGER = 2048
_LARGE_REDUCTION = 64

_SUMS = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceLogSum", "GlobalAveragePool", "AveragePool", "CumSum"}
_SUMS_OF_SQUARES = {"ReduceL2", "ReduceSumSquare", "GlobalLpPool", "LpPool"}
_NORMS = {
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("LpNormalization", "MeanVarianceNormalization", "LRN"),
}
_STEEP = {"Softmax", "LogSoftmax", "ReduceLogSumExp", "Exp", "Pow", "Sqrt", "Reciprocal", "Log"}
_TRANSFORMS = {"RealFft2", "InverseRealFft2"}
_SENSITIVE_NEAR_ZERO = {"Sqrt", "Reciprocal", "Log", "Div", "Pow"}
_LAYERS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "DequantizeLinear"}
_QDQ = {"QuantizeLinear", "DequantizeLinear"}


def find_risks(network: Network, peaks: Mapping[str, float], cautious: bool) -> dict[str, str]:
    graph = legacy.edit(network.proto).graph
    risks: dict[ir.Node, str] = {}
    for node in graph:
        if risk := _range_risk(node, peaks) or _follows_risk(node, risks) or (cautious and _unmeasured_risk(node)):
            risks[node] = risk
    for node in _arithmetic_behind(_decoded_boxes(network, graph)):
        risks.setdefault(node, "decodes boxes")
    for node in _arithmetic_behind(node.inputs[0] for node in graph if _makes_indices(node)):
        risks.setdefault(node, "computes indices")
    # A Cast between a Q/DQ pair and its layer would stop TensorRT from fusing them.
    for node in reversed(graph):
        if node.op_type in _QDQ and any(reader in risks for reader in graphs.readers(node.outputs[0])):
            risks.setdefault(node, "feeds an FP32 layer")
    return {str(node.outputs[0].name): risk for node, risk in risks.items()}


def _range_risk(node: ir.Node, peaks: Mapping[str, float]) -> str | None:
    def peak_of(value: ir.Value | None) -> float:
        array = graphs.constant(value)
        return peaks.get(str(value and value.name), 0) if array is None else float(np.abs(array).max(initial=0))

    inputs = [node.inputs[index] for index in float_inputs(node)]
    if node.op_type == "Clip":  # a bound too large for FP16 becomes infinite, which clips nothing either
        inputs = [value for value in inputs if graphs.constant(value) is None or peak_of(value) <= _LARGEST]
    largest = max(map(peak_of, [*inputs, *node.outputs]))
    if largest > _LARGEST:
        return f"reaches {largest:.3g}"
    if node.op_type == "Cast" and not inputs and largest > _LARGEST_EXACT_INTEGER:
        return "holds whole numbers that FP16 would round"
    if inputs and node.op_type in _SUMS | _SUMS_OF_SQUARES | _NORMS:
        term = peak_of(inputs[0]) if node.op_type in _SUMS else peak_of(inputs[0]) ** 2
        if term * _terms(node) > _LARGEST:
            return f"adds up terms of up to {term:.3g}"
    # A layer's tiny bias is harmless, and a tiny Q/DQ scale is rounded up.
    watched = node.outputs if node.op_type in _LAYERS | _QDQ else [*inputs, *node.outputs]
    smallest = min(filter(None, map(peak_of, watched)), default=1)
    return f"holds values as small as {smallest:.3g}" if smallest < _SMALLEST else None


def _follows_risk(node: ir.Node, risks: Mapping[ir.Node, str]) -> str | None:
    """An epsilon that is added in FP32 must last until the root and the division that it guards."""
    follows = node.op_type in _SENSITIVE_NEAR_ZERO and any(source in risks for source in node.predecessors())
    return "continues an FP32 calculation" if follows else None


def _unmeasured_risk(node: ir.Node) -> str | None:
    square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    large_sum = node.op_type in _SUMS and _terms(node) >= _LARGE_REDUCTION
    after_square = node.op_type in _SUMS and any(
        source.op_type == "Pow" or (source.op_type == "Mul" and source.inputs[0] is source.inputs[1])
        for source in node.predecessors()
    )
    feeds_root = node.op_type == "Add" and any(reader.op_type == "Sqrt" for reader in node.successors())
    if (
        square
        or large_sum
        or after_square
        or feeds_root
        or node.op_type in _NORMS | _SUMS_OF_SQUARES | _STEEP | _TRANSFORMS
    ):
        return "is part of a norm, softmax or large reduction"
    return None


def _terms(node: ir.Node) -> float:
    """At most how many values go into one sum."""
    attributes = graphs.attributes_of(node)
    if "kernel_shape" in attributes:
        return math.prod(attributes["kernel_shape"])
    before, after = graphs.sizes(node.inputs[0]), graphs.sizes(node.outputs[0])
    if before is None or after is None:
        return math.inf
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        before = before[attributes.get("axis", -1) :]
    count = math.prod(size or 1 for size in before)
    return count if node.op_type in {*_NORMS, "CumSum"} else count / math.prod(size or 1 for size in after)


def _decoded_boxes(network: Network, graph: ir.Graph) -> list[ir.Value]:
    head = network.spec.head
    if head is None:
        return list(graph.outputs) if network.spec.task == "detect" else []
    boxes = {level.box.output for level in head.levels}
    return [output for output in graph.outputs if output.name in boxes and head.coding in ("xyxy", "cxcywh")]


def _makes_indices(node: ir.Node) -> bool:
    to_integer = node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).is_integer()
    return to_integer or node.op_type in ("Floor", "Ceil", "Round")


def _arithmetic_behind(values: Iterable[ir.Value | None]) -> Iterator[ir.Node]:
    """The nodes between these values and the last learned layers."""
    waiting, seen = list(values), set()
    while waiting:
        value = waiting.pop()
        node = value.producer() if value is not None and value.dtype == ir.DataType.FLOAT else None
        if node is not None and node not in seen and node.op_type not in _LAYERS:
            seen.add(node)
            waiting += node.inputs
            yield node
