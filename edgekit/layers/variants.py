"""The layers in a graph, and its two graph variants: one for the layers' plugins, and one of standard operators.

No function here changes the model that it is given. Where there is nothing to do, it returns that same model.
"""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from edgekit import graphs
from edgekit.errors import InputError
from edgekit.layers import LAYERS
from edgekit.layers.functions import DOMAIN, Layer, add_functions

_OLDEST_OPSET = 16  # the first with GridSample


def is_layer(node: ir.Node) -> bool:
    """Tell whether a node is one of edgekit's layers or a user's."""
    return "plugin_namespace" in node.attributes


def _builtin_layer(node: ir.Node) -> Layer | None:
    return LAYERS.get(node.op_type) if node.domain == DOMAIN else None


def float32_inputs(node: ir.Node) -> list[int]:
    """List the positions of the inputs that stay FP32 when a node's other inputs and its output are FP16."""
    layer = _builtin_layer(node)
    return [layer.inputs.index(name) for name in layer.float32] if layer else []


def takes_any_size(node: ir.Node) -> bool:
    """Tell whether a node is a layer that computes the same at each pixel when the network's input is resized."""
    layer = _builtin_layer(node)
    return layer is not None and layer.any_size


def output_shape(node: ir.Node, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """Return the output shape of one of edgekit's layers for inputs of these shapes, or None for any other node."""
    if not (layer := _builtin_layer(node)):
        return None
    inputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in zip(layer.inputs, shapes, strict=True)]
    call = ir.Node(node.domain, node.op_type, inputs, node.attributes.values())
    model = ir.Model(ir.Graph(inputs, [], nodes=[call], opset_imports={"": _OLDEST_OPSET}, name="layer"), ir_version=8)
    add_functions(model, [layer])
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return tuple(size or 0 for size in graphs.sizes(call.outputs[0]) or ())


def layer_names(model: ir.Model) -> list[str]:
    """List the kinds of layer in a model, edgekit's and the user's."""
    return sorted({node.op_type for node in model.graph if is_layer(node)})


def uses_builtin(model: ir.Model) -> bool:
    """Tell whether a model has any of edgekit's own layers."""
    return any(node.domain == DOMAIN for node in model.graph)


def attach_bodies(model: ir.Model) -> ir.Model:
    """Return the model with the functions of edgekit's layers, built for its present opset."""
    if uses_builtin(model):
        model = model.clone()
        add_functions(model, LAYERS.values())
    return model


def inline_other_functions(model: ir.Model) -> ir.Model:
    """Return the model with every function inlined that is not a layer."""
    layers = {node.op_identifier() for node in graphs.all_nodes(model) if is_layer(node)}
    return model if layers >= model.functions.keys() else _inline(model, lambda one: one.identifier() not in layers)


def with_plugins(model: ir.Model, *, user_layers: bool = True) -> ir.Model:
    """Return the graph variant for plugins, which only TensorRT can run.

    It keeps the nodes of edgekit's layers, and of the user's unless `user_layers` is False. It holds no function,
    because TensorRT before 10.7 would run a layer's function in place of its plugin.
    """
    kept = {node.op_identifier() for node in model.graph if is_layer(node) and (user_layers or node.domain == DOMAIN)}
    variant = _inline(model, lambda function: function.identifier() not in kept)
    if taken := [name for name in layer_names(variant) if onnx.defs.has(name)]:
        raise InputError(
            f"The layer {taken[0]} is named like an ONNX operator, which TensorRT would run in place of its plugin."
            " Rename the layer and its plugin."
        )
    variant.functions.clear()  # if there are any, `_inline` has made a copy
    return variant


def without_plugins(model: ir.Model) -> ir.Model:
    """Return the graph variant of standard operators, in which every layer's body is inlined."""
    return _inline(model, lambda _: True)


def body_tensors(model: ir.Model, variant: ir.Model) -> list[str]:
    """List the tensors that the inlined bodies compute in one of a model's graph variants. They must stay FP32."""
    outer = {value.name for node in model.graph.all_nodes() for value in node.outputs}
    computed = (node.outputs[0].name for node in variant.graph.all_nodes() if node.op_type != "Constant")
    return [str(name) for name in computed if name not in outer]


def _inline(model: ir.Model, chosen: Callable[[ir.Function], bool]) -> ir.Model:
    if not model.functions and not uses_builtin(model):
        return model
    copy = model.clone()
    add_functions(copy, LAYERS.values())
    passes = ir.passes.Sequential(common.InlinePass(chosen), common.RemoveUnusedOpsetsPass(), common.NameFixPass())
    return passes(copy).model
