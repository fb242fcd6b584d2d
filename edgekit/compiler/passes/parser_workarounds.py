"""Exact rewrites of what TensorRT 10.3's parser refuses, or accepts and then computes wrongly."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler.network import Network
from edgekit.compiler.operators import is_too_new
from edgekit.compiler.passes.rewriting import Pass
from edgekit.compiler.passes.simplifier import simplify
from edgekit.graphs import NodeBuilder, given_inputs
from edgekit.layers import variants

_FIRST_CHANNEL_SCALED_GROUP_NORM = 21
_LARGEST_UNROLLED_POWER = 8
_MISSING_FROM_TENSORRT = ("CenterCropPad", "BlackmanWindow", "HammingWindow", "HannWindow")

Workaround = Callable[[ir.Node, NodeBuilder, int], ir.Value | None]
"""Takes a node, a builder and the opset. Returns what now gives the node's first output, or None for no change."""


def _everywhere(op_types: str, workaround: Workaround) -> Pass:
    """Make a pass that offers a workaround each node of these types, in branches, loops and layers' bodies too."""

    def nodes_of(model: ir.Model) -> list[ir.Node]:
        return [node for node in graphs.all_nodes(model) if graphs.is_op(node, *op_types.split())]

    def run(network: Network) -> Network:
        if not nodes_of(network.model):
            return network
        model, changed = graphs.edit(network.model), False
        for node in nodes_of(model):
            output = node.outputs[0]
            if result := workaround(node, NodeBuilder(output), graphs.opset_of(model)):
                changed = True
                if result is not output:
                    graphs.replace_value(output, result)
        return replace(network, model=graphs.finish(model)) if changed else network

    return run


def _shaped_like(op: NodeBuilder, value: ir.Value, other: ir.Value) -> ir.Value:
    sizes = graphs.sizes(other) or (None, None)
    known = sizes.count(None) < 2
    return op.Reshape(value, [-1 if size is None else size for size in sizes] if known else op.Shape(other))


def inline_functions(network: Network) -> Network:
    """Inline the functions that are not layers.

    Before TensorRT 10.8, a function's input that is named like a tensor outside it reads that tensor.
    """
    model = variants.inline_other_functions(network.model)
    return network if model is network.model else replace(network, model=model)


def expand_operators(network: Network) -> Network:
    """Replace each operator that TensorRT lacks with the older ones by which ONNX defines it."""
    opset = graphs.opset_of(network.model)
    # The simplifier would put an RMSNormalization together again, so that has a workaround of its own.
    used = {node.op_type for node in network.model.graph.all_nodes() if not node.domain} - {"RMSNormalization"}
    lacking = (one for one in sorted(used) if one in _MISSING_FROM_TENSORRT or is_too_new(one, opset))
    defined = [("", op_type) for op_type in lacking if _has_definition(onnx.defs.get_schema(op_type, opset))]
    if not defined:
        return network
    typed = graphs.edit(network.model)
    for node in typed.graph.all_nodes():
        if (node.domain, node.op_type) in defined:
            _write_defaults(node, opset)
    inline = partial(onnx.inliner.inline_selected_functions, function_ids=defined, inline_schema_functions=True)
    # The definitions compute axes that TensorRT needs as constants.
    return simplify(replace(network, model=graphs.apply_onnx_tool(typed, inline)))


def _write_defaults(node: ir.Node, opset: int) -> None:
    """Write out default attributes, which the inliner loses before ONNX 1.24."""
    for name, attribute in sorted(onnx.defs.get_schema(node.op_type, opset).attributes.items()):
        if attribute.default_value.name and name not in node.attributes:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)


def _has_definition(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def _default_grid_sample_mode(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Drop the mode "linear", the opset 20 name for the default, which TensorRT reads as nearest."""
    if graphs.attributes_of(node).get("mode") != "linear":
        return None
    del node.attributes["mode"]
    return node.outputs[0]


def _plain_scatter(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Remove ScatterND's `reduction`, which the parser refuses even as "none", by using ScatterElements on rows."""
    reduction = graphs.attributes_of(node).get("reduction")
    if reduction == "none":
        del node.attributes["reduction"]
        return node.outputs[0]
    data, indices, updates = given_inputs(node)
    sizes, depth = graphs.sizes(data), (graphs.sizes(indices) or (None,))[-1]
    if reduction is None or sizes is None or depth is None or None in sizes[1:]:
        return None
    inner = [size or 0 for size in sizes[1:]]
    row = math.prod(inner[depth - 1 :])
    lengths, indices = op.Shape(data, end=depth), op.Reshape(indices, [-1, depth])
    from_start = op.Where(op.Less(indices, 0), op.Add(indices, lengths), indices)
    strides = [math.prod(inner[axis : depth - 1]) for axis in range(depth)]
    rows, updates = op.ReduceSum(op.Mul(from_start, strides), [1]), op.Reshape(updates, [-1, row])
    flat = op.ScatterElements(op.Reshape(data, [-1, row]), op.Expand(rows, [1, row]), updates, reduction=reduction)
    return _shaped_like(op, flat, data)


def _float_power(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Remove integers from both sides of a Pow, where the parser takes none."""
    base, exponent = given_inputs(node)
    power = graphs.constant(exponent)
    if base.dtype is not None and base.dtype.is_integer():
        if power is None or power.ndim or power not in range(1, _LARGEST_UNROLLED_POWER + 1):
            return None
        product = op.Identity(base)
        for _ in range(int(power) - 1):
            product = op.Mul(product, base)
        return product
    dtype = exponent.dtype if power is None else ir.DataType.from_numpy(power.dtype)
    if dtype is None or not dtype.is_integer():
        return None
    if base.dtype is None:
        return op.Pow(base, op.CastLike(exponent, base))
    typed = op.Cast(exponent, to=int(base.dtype)) if power is None else power.astype(base.dtype.numpy())
    return op.Pow(base, typed)


def _instance_norm_of_groups(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Use InstanceNormalization, since TensorRT takes a scale for each group and opset 21 has one for each channel."""
    (x, scale, bias), settings = given_inputs(node), graphs.attributes_of(node)
    sizes = graphs.sizes(x)
    if sizes is None or x.dtype is None or opset < _FIRST_CHANNEL_SCALED_GROUP_NORM:
        return None
    groups, per_channel = settings["num_groups"], [-1] + [1] * (len(sizes) - 2)
    ones, epsilon = np.ones(groups, x.dtype.numpy()), settings.get("epsilon", 1e-5)
    normalised = op.InstanceNormalization(op.Reshape(x, [0, groups, -1]), ones, 0 * ones, epsilon=epsilon)
    gain, shift = (
        op.Reshape(value, per_channel) if (array := graphs.constant(value)) is None else array.reshape(per_channel)
        for value in (scale, bias)
    )
    return op.Add(op.Mul(_shaped_like(op, normalised, x), gain), shift)


def _explicit_rms_norm(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Write out RMSNormalization, which the parser lacks."""
    (x, scale), settings = given_inputs(node), graphs.attributes_of(node)
    sizes = graphs.sizes(x)
    if sizes is None or x.dtype is None:
        return None
    mean_square = op.ReduceMean(op.Mul(x, x), list(range(len(sizes))[settings.get("axis", -1) :]))
    epsilon = np.array(settings.get("epsilon", 1e-5), x.dtype.numpy())
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), scale)


def _unscaled_gemm(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Take alpha and beta out of a Gemm. The parser applies them in FP32, which a strongly typed network refuses."""
    settings, dtype = graphs.attributes_of(node), node.outputs[0].dtype
    alpha, beta = settings.pop("alpha", 1.0), settings.pop("beta", 1.0)
    if alpha == beta == 1 or dtype is None:
        return None

    def times(value: ir.Value, factor: float) -> Any:
        typed, array = np.array(factor, dtype.numpy()), graphs.constant(value)
        return value if factor == 1 else op.Mul(value, typed) if array is None else np.asarray(array * typed)

    a, b, *bias = given_inputs(node)
    bias = [times(value, beta) for value in bias]
    if alpha == 1 or graphs.constant(b) is not None:
        return op.Gemm(a, times(b, alpha), *bias, **settings)
    product = times(op.Gemm(a, b, **settings), alpha)  # a Mul before the Gemm would separate it from its Q/DQ pair
    return op.Add(product, *bias) if bias else product


def _explicit_mean(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Write out Mean and MeanVarianceNormalization, to which the parser gives FP32 constants in an FP16 graph."""
    inputs, dtype = given_inputs(node), node.outputs[0].dtype
    if dtype is None:
        return None
    if node.op_type == "Mean":
        return op.Div(op.Sum(*inputs), np.array(len(inputs), dtype.numpy()))
    axes = list(graphs.attributes_of(node).get("axes", (0, 2, 3)))

    def mean(value: ir.Value) -> ir.Value:
        return op.ReduceMean(value, axes) if opset >= 18 else op.ReduceMean(value, axes=axes)

    centred = op.Sub(inputs[0], mean(inputs[0]))
    return op.Div(centred, op.Add(op.Sqrt(mean(op.Mul(centred, centred))), np.array(1e-9, dtype.numpy())))


def _pool_magnitudes(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Take absolute values before a GlobalLpPool with an odd p, since the parser omits them."""
    [x] = given_inputs(node)
    if graphs.attributes_of(node).get("p", 2) % 2 == 0 or graphs.is_op(x.producer(), "Abs"):
        return None
    node.replace_input_with(0, op.Abs(x))
    return node.outputs[0]


def _supported_type(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Replace a Relu of integers or a reduction of booleans, which the parser refuses."""
    x, *others = given_inputs(node)
    if node.op_type == "Relu":
        return op.Max(x, np.zeros((), x.dtype.numpy())) if x.dtype is not None and x.dtype.is_integer() else None
    if x.dtype != ir.DataType.BOOL:
        return None
    integers = op.Cast(x, to=int(ir.DataType.INT32))
    return op.Greater(getattr(op, node.op_type)(integers, *others, **graphs.attributes_of(node)), np.int32(0))


def _without_unused_outputs(node: ir.Node, op: NodeBuilder, opset: int) -> ir.Value | None:
    """Remove optional outputs that nothing reads, since the parser refuses them."""
    if len(node.outputs) == 1 or any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return None
    node.resize_outputs(1)
    return node.outputs[0]


PARSER_PASSES: dict[str, Pass] = {
    "inline functions": inline_functions,
    "expand operators that TensorRT lacks": expand_operators,
    "rewrite GridSample's mode": _everywhere("GridSample", _default_grid_sample_mode),
    "rewrite ScatterND's reduction": _everywhere("ScatterND", _plain_scatter),
    "rewrite integer powers": _everywhere("Pow", _float_power),
    "rewrite GroupNormalization": _everywhere("GroupNormalization", _instance_norm_of_groups),
    "rewrite RMSNormalization": _everywhere("RMSNormalization", _explicit_rms_norm),
    "fold Gemm's factors": _everywhere("Gemm", _unscaled_gemm),
    "rewrite means": _everywhere("Mean MeanVarianceNormalization", _explicit_mean),
    "rewrite GlobalLpPool": _everywhere("GlobalLpPool", _pool_magnitudes),
    "rewrite integer and boolean operators": _everywhere("Relu ReduceMax ReduceMin", _supported_type),
    "remove unused outputs": _everywhere("MaxPool LayerNormalization", _without_unused_outputs),
}
