"""TRANSITIONAL: protobuf wrappers of `edgekit.layers.variants` and `edgekit.layers.fusion`."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.layers import fusion, variants


def _through(change: Callable[[ir.Model], ir.Model], model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions and not any(node.domain for node in model.graph.node):
        return model
    return ir.to_proto(change(graphs.from_proto(model)))


attach_bodies = partial(_through, variants.attach_bodies)
with_layers = partial(_through, variants.inline_other_functions)
without_plugins = partial(_through, variants.without_plugins)


def with_plugins(model: onnx.ModelProto, *, foreign: bool = True) -> onnx.ModelProto:
    return _through(partial(variants.with_plugins, user_layers=foreign), model)


def fuse(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    fused, found = fusion.fuse(graphs.from_proto(model))
    return ir.to_proto(fused) if found else model, found


def is_layer(node: onnx.NodeProto) -> bool:
    return any(attribute.name == "plugin_namespace" for attribute in node.attribute)


def float32_inputs(node: onnx.NodeProto) -> list[int]:
    return variants.float32_inputs(ir.serde.deserialize_node(node))


def takes_any_size(node: onnx.NodeProto) -> bool:
    return variants.takes_any_size(ir.serde.deserialize_node(node))


def output_shape(node: onnx.NodeProto, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    return variants.output_shape(ir.serde.deserialize_node(node), shapes)


def layer_names(model: onnx.ModelProto) -> list[str]:
    return sorted({node.op_type for node in model.graph.node if is_layer(node)})


def uses_builtin(model: onnx.ModelProto) -> bool:
    return any(node.domain == "edgekit" for node in model.graph.node)


def defines_layer(model: onnx.ModelProto, function: onnx.FunctionProto) -> bool:
    called = (node for node in model.graph.node if (node.domain, node.op_type) == (function.domain, function.name))
    return any(map(is_layer, called))


def body_tensors(model: onnx.ModelProto, inlined: onnx.ModelProto) -> list[str]:
    return variants.body_tensors(ir.from_proto(model), ir.from_proto(inlined))
