"""A graph with layers has two forms: one whose nodes TensorRT hands to plugins, and one of standard operators."""

import copy
from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes import common

from edgekit.compiler.importer.structure import nested
from edgekit.errors import InputError
from edgekit.layers.functions import DOMAIN, DYSAMPLE, LAYERS, SELECTIVE_SCAN_2D, attach
from edgekit.layers.functions.layer import OLDEST_OPSET

_PLUGIN_MARK = "plugin_namespace"


def is_layer(node: onnx.NodeProto) -> bool:
    """One of edgekit's layers, or a user's."""
    return any(attribute.name == _PLUGIN_MARK for attribute in node.attribute)


def float32_inputs(node: onnx.NodeProto) -> list[int]:
    """The inputs that stay FP32 when the node's other inputs and its output are FP16."""
    layer = LAYERS.get(node.op_type) if node.domain == DOMAIN else None
    return [layer.inputs.index(name) for name in layer.float32] if layer else []


def takes_any_size(node: onnx.NodeProto) -> bool:
    """The others measure in fractions of the map, or are given its size."""
    return node.domain == DOMAIN and node.op_type in (DYSAMPLE.name, SELECTIVE_SCAN_2D.name)


def output_shape(node: onnx.NodeProto, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """What one of edgekit's layers gives for inputs of these shapes. None for any other node."""
    if node.domain != DOMAIN or node.op_type not in LAYERS:
        return None
    inputs = {
        name: helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in zip(node.input, shapes, strict=True)
    }
    graph = helper.make_graph([node], "layer", list(inputs.values()), [])
    model = attach_bodies(helper.make_model(graph, opset_imports=[helper.make_opsetid("", OLDEST_OPSET)]))
    [output] = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    return tuple(size.dim_value for size in output.type.tensor_type.shape.dim)


def layer_names(model: onnx.ModelProto) -> list[str]:
    return sorted({node.op_type for node in model.graph.node if is_layer(node)})


def uses_builtin(model: onnx.ModelProto) -> bool:
    return any(node.domain == DOMAIN for node in model.graph.node)


def attach_bodies(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the functions of edgekit's layers, at its present opset."""
    if uses_builtin(model):
        model = copy.deepcopy(model)
        attach(model, LAYERS.values())
    return model


def defines_layer(model: onnx.ModelProto, function: onnx.FunctionProto | ir.Function) -> bool:
    called = (node for node in model.graph.node if (node.domain, node.op_type) == (function.domain, function.name))
    return any(map(is_layer, called))


def with_layers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Only layers remain functions."""
    return _inlined(model, lambda function: not defines_layer(model, function))


def with_plugins(model: onnx.ModelProto, *, foreign: bool = True) -> onnx.ModelProto:
    """The nodes of edgekit's layers and, with `foreign`, of the user's, and no function at all.

    TensorRT before 10.7 would run a layer's function in place of its plugin. So only TensorRT can run this graph.
    """
    kept = _inlined(model, lambda one: not (defines_layer(model, one) and (foreign or one.domain == DOMAIN)))
    if taken := [name for name in layer_names(kept) if onnx.defs.has(name)]:
        raise InputError(
            f"The layer {taken[0]} is named like an ONNX operator, which TensorRT would run in place of its plugin."
            " Rename the layer and its plugin."
        )
    del kept.functions[:]  # where there are any, this is a copy
    return kept


def body_tensors(model: onnx.ModelProto, inlined: onnx.ModelProto) -> list[str]:
    """What the layers' bodies compute, all in FP32, in the graph that `without_plugins` made of the model."""
    outer = {name for node in nested(model.graph.node) for name in node.output}
    computing = (node for node in nested(inlined.graph.node) if node.op_type != "Constant")
    return [node.output[0] for node in computing if node.output[0] not in outer]


def without_plugins(model: onnx.ModelProto) -> onnx.ModelProto:
    return _inlined(model, lambda _: True)


def _inlined(model: onnx.ModelProto, chosen: Callable[[ir.Function], bool]) -> onnx.ModelProto:
    model = attach_bodies(model)
    if not model.functions:
        return model
    passes = ir.passes.Sequential(common.InlinePass(chosen), common.RemoveUnusedOpsetsPass(), common.NameFixPass())
    return ir.to_proto(passes(ir.from_proto(model)).model)
