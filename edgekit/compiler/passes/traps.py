"""Exact rewrites of what TensorRT 10.3's parser refuses, or takes without complaint and then computes wrongly."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler import fusion, legacy
from edgekit.compiler.importer.structure import nested
from edgekit.compiler.network import Network
from edgekit.compiler.operators import is_too_new
from edgekit.compiler.passes.rewriting import Pass
from edgekit.compiler.passes.simplifier import simplify

_FIRST_CHANNEL_SCALED_GROUP_NORM = 21
_LARGEST_UNROLLED_POWER = 8
_DEFINED_BY_OTHERS = ("CenterCropPad", "BlackmanWindow", "HammingWindow", "HannWindow")  # that TensorRT lacks

Rewrite = Callable[[ir.Node, int], bool]
"""Takes a node and the graph's opset, and says whether it changed anything."""


class _Replacement:
    """Builds the nodes that take one node's place: `op.Add(x, y)`. An array becomes a constant."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self._node, self._graph = node, node.graph

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: Any, **attributes: Any) -> ir.Value:
            name = f"{self._node.outputs[0].name}.{op_type}{len(self._graph)}"
            operands = [
                value if isinstance(value, ir.Value) else self.Constant(value=ir.tensor(np.asarray(value)))
                for value in inputs
            ]
            return graphs.add_node(self._graph, name, op_type, operands, **attributes)

        return add

    def shaped_like(self, value: ir.Value, other: ir.Value) -> ir.Value:
        sizes = graphs.sizes(other) or (None, None)
        known = sizes.count(None) < 2
        return self.Reshape(value, [-1 if size is None else size for size in sizes] if known else self.Shape(other))

    def done(self, result: ir.Value) -> bool:
        graphs.replace_value(self._node.outputs[0], result)
        return True


def _everywhere(op_types: str, rewrite: Rewrite) -> Pass:
    """The pass that offers a rewrite each node of these types, in branches, loops and layers' bodies too."""
    wanted = set(op_types.split())

    def run(network: Network) -> Network:
        bodies = (node for function in network.proto.functions for node in function.node)
        if not any(node.op_type in wanted for node in nested([*network.proto.graph.node, *bodies])):
            return network
        model, opset = legacy.edit(network.proto), legacy.opset_of(network.proto)
        scopes = model.graph, *(function.graph for function in model.functions.values())
        nodes = [node for graph in scopes for node in graph.all_nodes() if node.op_type in wanted and not node.domain]
        changes = [rewrite(node, opset) for node in nodes]
        return replace(network, model=legacy.finish(model)) if any(changes) else network

    return run


def _constant(value: ir.Value | None) -> Any:
    """Also in a function, which has Constant nodes in place of initializers."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def inline_functions(network: Network) -> Network:
    """Before 10.8, a function's input that is named like a tensor outside it reads that tensor."""
    if all(fusion.defines_layer(network.proto, function) for function in network.proto.functions):
        return network
    return replace(network, model=fusion.with_layers(network.proto))


def expand_operators(network: Network) -> Network:
    """An operator that TensorRT lacks becomes the older ones by which ONNX defines it."""
    opset = legacy.opset_of(network.proto)
    # The simplifier would put an RMSNormalization together again, so that has a rewrite of its own.
    used = {node.op_type for node in nested(network.proto.graph.node) if not node.domain} - {"RMSNormalization"}
    lacking = (one for one in sorted(used) if one in _DEFINED_BY_OTHERS or is_too_new(one, opset))
    defined = [("", op_type) for op_type in lacking if _has_definition(onnx.defs.get_schema(op_type, opset))]
    if not defined:
        return network
    typed = onnx.shape_inference.infer_shapes(network.proto)
    typed.graph.value_info.extend(  # the inliner does not look at an initializer's own type
        onnx.helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in typed.graph.initializer
    )
    for node in nested(typed.graph.node):
        if (node.domain, node.op_type) in defined:
            _write_defaults(node, opset)
    expanded = onnx.inliner.inline_selected_functions(typed, defined, inline_schema_functions=True)
    return simplify(replace(network, model=expanded))  # the definitions compute axes that TensorRT needs as constants


def _write_defaults(node: onnx.NodeProto, opset: int) -> None:
    """Before ONNX 1.24, the inliner loses an attribute that is left at its default."""
    given, schema = {attribute.name for attribute in node.attribute}, onnx.defs.get_schema(node.op_type, opset)
    defaults = (attribute.default_value for name, attribute in sorted(schema.attributes.items()) if name not in given)
    node.attribute.extend(default for default in defaults if default.name)


def _has_definition(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def _default_grid_sample_mode(node: ir.Node, opset: int) -> bool:
    """Opset 20 renamed "bilinear" to "linear", which TensorRT reads as nearest. Both agree on the default."""
    return graphs.attributes_of(node).get("mode") == "linear" and node.attributes.pop("mode") is not None


def _plain_scatter(node: ir.Node, opset: int) -> bool:
    """ScatterND may have no `reduction`, not even "none". ScatterElements may, so the rows are numbered for that."""
    reduction = graphs.attributes_of(node).get("reduction")
    if reduction == "none":
        del node.attributes["reduction"]
        return True
    data, indices, updates = _operands(node)
    sizes, depth = graphs.sizes(data), (graphs.sizes(indices) or (None,))[-1]
    if reduction is None or sizes is None or depth is None or None in sizes[1:]:
        return False
    op, inner = _Replacement(node), [size or 0 for size in sizes[1:]]
    row = math.prod(inner[depth - 1 :])
    lengths, indices = op.Shape(data, end=depth), op.Reshape(indices, [-1, depth])
    from_start = op.Where(op.Less(indices, 0), op.Add(indices, lengths), indices)
    strides = [math.prod(inner[axis : depth - 1]) for axis in range(depth)]
    rows, updates = op.ReduceSum(op.Mul(from_start, strides), [1]), op.Reshape(updates, [-1, row])
    flat = op.ScatterElements(op.Reshape(data, [-1, row]), op.Expand(rows, [1, row]), updates, reduction=reduction)
    return op.done(op.shaped_like(flat, data))


def _float_power(node: ir.Node, opset: int) -> bool:
    """Neither side of a Pow may be an integer."""
    (base, exponent), op = _operands(node), _Replacement(node)
    power = _constant(exponent)
    if base.dtype is not None and base.dtype.is_integer():
        if power is None or power.ndim or power not in range(1, _LARGEST_UNROLLED_POWER + 1):
            return False
        product = op.Identity(base)
        for _ in range(int(power) - 1):
            product = op.Mul(product, base)
        return op.done(product)
    dtype = exponent.dtype if power is None else ir.DataType.from_numpy(power.dtype)
    if dtype is None or not dtype.is_integer():
        return False
    if base.dtype is None:
        return op.done(op.Pow(base, op.CastLike(exponent, base)))
    typed = op.Cast(exponent, to=int(base.dtype)) if power is None else power.astype(base.dtype.numpy())
    return op.done(op.Pow(base, typed))


def _instance_norm_of_groups(node: ir.Node, opset: int) -> bool:
    """TensorRT takes one scale a group, and from opset 21 there is one a channel."""
    (x, scale, bias), settings, op = _operands(node), graphs.attributes_of(node), _Replacement(node)
    sizes = graphs.sizes(x)
    if sizes is None or x.dtype is None or opset < _FIRST_CHANNEL_SCALED_GROUP_NORM:
        return False
    groups, along_channels = settings["num_groups"], [-1] + [1] * (len(sizes) - 2)
    ones, epsilon = np.ones(groups, x.dtype.numpy()), settings.get("epsilon", 1e-5)
    normalised = op.InstanceNormalization(op.Reshape(x, [0, groups, -1]), ones, 0 * ones, epsilon=epsilon)
    gain, shift = (
        op.Reshape(value, along_channels) if (array := _constant(value)) is None else array.reshape(along_channels)
        for value in (scale, bias)
    )
    return op.done(op.Add(op.Mul(op.shaped_like(normalised, x), gain), shift))


def _explicit_rms_norm(node: ir.Node, opset: int) -> bool:
    (x, scale), settings, op = _operands(node), graphs.attributes_of(node), _Replacement(node)
    sizes = graphs.sizes(x)
    if sizes is None or x.dtype is None:
        return False
    mean_square = op.ReduceMean(op.Mul(x, x), list(range(len(sizes))[settings.get("axis", -1) :]))
    epsilon = np.array(settings.get("epsilon", 1e-5), x.dtype.numpy())
    return op.done(op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), scale))


def _unscaled_gemm(node: ir.Node, opset: int) -> bool:
    """The parser multiplies by alpha and beta in FP32, which a strongly typed FP16 network refuses."""
    settings, op, dtype = graphs.attributes_of(node), _Replacement(node), node.outputs[0].dtype
    alpha, beta = settings.pop("alpha", 1.0), settings.pop("beta", 1.0)
    if alpha == beta == 1 or dtype is None:
        return False

    def times(value: ir.Value, factor: float) -> Any:
        typed, array = np.array(factor, dtype.numpy()), _constant(value)
        return value if factor == 1 else op.Mul(value, typed) if array is None else np.asarray(array * typed)

    a, b, *bias = _operands(node)
    bias = [times(value, beta) for value in bias]
    if alpha == 1 or _constant(b) is not None:
        return op.done(op.Gemm(a, times(b, alpha), *bias, **settings))
    product = times(op.Gemm(a, b, **settings), alpha)  # a Mul before the Gemm would part it from its Q/DQ pair
    return op.done(op.Add(product, *bias) if bias else product)


def _explicit_mean(node: ir.Node, opset: int) -> bool:
    """The parser writes Mean's FP16 factor as FP32 bits, and gives MeanVarianceNormalization an FP32 epsilon."""
    inputs, op, dtype = _operands(node), _Replacement(node), node.outputs[0].dtype
    if dtype is None:
        return False
    if node.op_type == "Mean":
        return op.done(op.Div(op.Sum(*inputs), np.array(len(inputs), dtype.numpy())))
    axes = list(graphs.attributes_of(node).get("axes", (0, 2, 3)))

    def mean(value: ir.Value) -> ir.Value:
        return op.ReduceMean(value, axes) if opset >= 18 else op.ReduceMean(value, axes=axes)

    centred = op.Sub(inputs[0], mean(inputs[0]))
    return op.done(op.Div(centred, op.Add(op.Sqrt(mean(op.Mul(centred, centred))), np.array(1e-9, dtype.numpy()))))


def _pool_magnitudes(node: ir.Node, opset: int) -> bool:
    """The parser's GlobalLpPool forgets to take absolute values, which matters for an odd p."""
    [x] = _operands(node)
    source = x.producer()
    if graphs.attributes_of(node).get("p", 2) % 2 == 0 or (source is not None and source.op_type == "Abs"):
        return False
    node.replace_input_with(0, _Replacement(node).Abs(x))
    return True


def _supported_type(node: ir.Node, opset: int) -> bool:
    """Relu takes no integers, and a reduction no booleans."""
    (x, *others), op = _operands(node), _Replacement(node)
    if node.op_type == "Relu":
        return x.dtype is not None and x.dtype.is_integer() and op.done(op.Max(x, np.zeros((), x.dtype.numpy())))
    if x.dtype != ir.DataType.BOOL:
        return False
    reduced = getattr(op, node.op_type)(op.Cast(x, to=int(ir.DataType.INT32)), *others, **graphs.attributes_of(node))
    return op.done(op.Greater(reduced, np.int32(0)))


def _without_unused_outputs(node: ir.Node, opset: int) -> bool:
    """The parser refuses these operators' optional outputs, even where nothing reads them."""
    if len(node.outputs) == 1 or _any_used(node.outputs[1:]):
        return False
    node.resize_outputs(1)
    return True


def _any_used(values: Iterable[ir.Value]) -> bool:
    return any(value.uses() or value.is_graph_output() for value in values)


PARSER_PASSES: dict[str, Pass] = {
    "inline functions": inline_functions,
    "expand operators that TensorRT lacks": expand_operators,
    "avoid the GridSample trap": _everywhere("GridSample", _default_grid_sample_mode),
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
