"""Reading and editing onnx-ir models. A change starts with `edit`, which makes a copy, and ends with `finish`.

Copies share their weights, so a tensor is replaced and never changed in place. Protobuf appears only where a model
enters or leaves: `parse`, `serialize`, and the calls to ONNX's own tools.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from edgekit.errors import ModelError

# No shape depends on the values of a tensor of one of these types that is this large.
_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8)
_LEAST_WEIGHT_ELEMENTS = 1024


def parse(content: bytes) -> ir.Model:
    """Read the bytes of an ONNX file that holds its own weights."""
    return ir.from_proto(onnx.load_model_from_string(content))


def serialize(model: ir.Model) -> bytes:
    """Return the bytes of an ONNX file. Equal models give equal bytes."""
    return ir.to_proto(model).SerializeToString(deterministic=True)


def edit(model: ir.Model) -> ir.Model:
    """Return a copy with its constants as initializers, and with every type and shape that can be inferred."""
    copy = model.clone()
    common.RemoveInitializersFromInputsPass()(copy)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(copy)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(copy)
    return copy


def finish(model: ir.Model) -> ir.Model:
    """Sort an edited model, make its names unique, and drop dead nodes and inner shapes, which may be stale."""
    common.TopologicalSortPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    model.ir_version = max(model.ir_version, 4)  # before 4, an initializer had to be an input
    for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
        value.type = value.shape = None
    return model


def extract(
    model: ir.Model, outputs: Iterable[ir.Value | str], inputs: Iterable[ir.Value | str] | None = None
) -> ir.Model:
    """Return the part that computes `outputs` from `inputs`, by default the model's own. An input needs a type."""
    taken = model.graph.inputs if inputs is None else inputs
    graph = ir.convenience.extract(model.graph, list(taken), list(dict.fromkeys(outputs)))
    for name in sorted(graph.initializers):  # they come in the order of a set, which differs from run to run
        graph.register_initializer(graph.initializers.pop(name))
    return ir.Model(graph, ir_version=model.ir_version, functions=[one.clone() for one in model.functions.values()])


def opset_of(model: ir.Model) -> int:
    """Return the version of the standard operators that a model uses."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))


def at_least_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return the model itself if its opset is this new, and otherwise a copy that ONNX's converter has raised to it."""
    if opset_of(model) >= opset:
        return model
    # The converter copies a model several times, so it gets the weights as inputs that have no values.
    hollow = model.clone()
    weights = {value.name: value.const_value for value in weights_of(hollow)}
    for value in weights_of(hollow):
        del hollow.graph.initializers[str(value.name)]
        value.const_value = None
        hollow.graph.inputs.extend([] if value.is_graph_input() else [value])
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(hollow), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"The graph cannot be raised from opset {opset_of(model)} to {opset}: {error}. Export it at opset {opset}."
        ) from None
    raised = ir.from_proto(proto)
    raised.ir_version = max(raised.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
    for value in [value for value in raised.graph.inputs if value.name in weights]:
        raised.graph.inputs.remove(value)
        value.const_value = weights[value.name]
        raised.graph.register_initializer(value)
    raised.functions.update(hollow.functions)
    for function in raised.functions.values():
        function.opset_imports[""] = opset
    return raised


def weights_of(model: ir.Model) -> list[ir.Value]:
    """List the main graph's large initializers."""
    return [
        value
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype in _WEIGHT_TYPES
        and tensor.size >= _LEAST_WEIGHT_ELEMENTS
        and not value.is_graph_output()
    ]


def weight_bytes(model: ir.Model) -> int:
    """Return the size of the main graph's initializers."""
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """List a node's inputs once each, with the outer values that its branches and loops read."""
    branches = [one.as_graph() for one in node.attributes.values() if one.type == ir.AttributeType.GRAPH]
    inner = [value for graph in branches for one in graph.all_nodes() for value in one.inputs]
    outer = [value for value in inner if value is not None and value.graph is node.graph]
    return list(dict.fromkeys([*(value for value in node.inputs if value is not None), *outer]))


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a value's array, or None if the value is computed or absent."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def operand(node: ir.Node, index: int) -> NDArray[Any] | None:
    """Return a node's input as an array, where it has that input and the input is constant."""
    return constant(node.inputs[index]) if index < len(node.inputs) else None


def add_constant(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    """Add an initializer. Its name is lengthened if it is taken."""
    while name in graph.initializers:
        name += "_"
    return ir.tape.Tape(graph).initializer(ir.tensor(np.array(array, order="C"), name=name))


def set_operand(node: ir.Node, index: int, array: NDArray[Any]) -> None:
    """Give a node a constant input of its own, which leaves the other readers of the old one alone."""
    assert node.graph is not None
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    node.replace_input_with(index, add_constant(node.graph, f"{node.outputs[0].name}.{index}", array))


def add_node(
    graph: ir.Graph, name: str, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """Append a node with one output of the same name, and return that. `finish` moves the node to its place."""
    return ir.tape.Tape(graph).op(op_type, inputs, attributes, name=name, output=ir.Value(name=name))


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`, which also takes its name, type and shape."""
    new.type, new.shape = old.type, old.shape
    old.name, new.name = f"{old.name}.replaced", old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def producer(value: ir.Value | None) -> ir.Node:
    """Return the node behind a value that is known to have one."""
    node = value.producer() if value is not None else None
    assert node is not None
    return node


def readers(value: ir.Value) -> list[ir.Node]:
    """List the nodes that read a value."""
    return list(value.consumers())


def sizes(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """Return a value's shape with None for each free axis, or None where even its rank is unknown."""
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Return the values of a node's attributes by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}
