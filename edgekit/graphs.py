"""Helpers for reading and editing graphs. `edit` opens a copy of a model, and `finish` closes it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from edgekit.compiler.weights import put_back, weights_of, without_weights
from edgekit.errors import ModelError


def edit(model: onnx.ModelProto) -> ir.Model:
    """A copy with every type and shape that can be inferred, and with its constants as initializers."""
    editable = ir.from_proto(onnx.shape_inference.infer_shapes(without_weights(model), data_prop=True))
    common.RemoveInitializersFromInputsPass()(editable)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editable)
    for name, tensor in weights_of(model).items():
        editable.graph.initializers[name].const_value = _shared(name, tensor)
    return editable


def _shared(name: str, proto: onnx.TensorProto) -> ir.LazyTensor:
    """A tensor that reads the proto's values, and that can be renamed without changing the proto."""
    tensor = ir.serde.deserialize_tensor(proto)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(proto.dims), name=name)


def finish(model: ir.Model) -> onnx.ModelProto:
    """Sorted, with unique names, and without dead nodes or inner shapes that an edit may have left stale."""
    common.TopologicalSortPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    model.ir_version = max(model.ir_version, 4)  # before 4, an initializer had to be an input
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    return proto


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def operand(node: ir.Node, index: int) -> NDArray[Any] | None:
    """A node's input, where it has that input and the input is constant."""
    return constant(node.inputs[index]) if index < len(node.inputs) else None


def add_constant(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def set_operand(node: ir.Node, index: int, array: NDArray[Any]) -> None:
    """Give a node a constant input of its own, which leaves the other readers of the old one alone."""
    assert node.graph is not None
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    node.replace_input_with(index, add_constant(node.graph, f"{node.outputs[0].name}.{index}", array))


def add_node(
    graph: ir.Graph, name: str, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """Append a node with one output, and return that output. `finish` moves the node to its place."""
    node = ir.node(op_type, inputs, attributes, name=name)
    node.outputs[0].name = name
    graph.append(node)
    return node.outputs[0]


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Every reader of `old` reads `new`, which also takes its name, type and shape."""
    new.type, new.shape = old.type, old.shape
    old.name, new.name = f"{old.name}.replaced", old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def producer(value: ir.Value | None) -> ir.Node:
    """The node behind a value that is known to have one."""
    node = value.producer() if value is not None else None
    assert node is not None
    return node


def readers(value: ir.Value) -> list[ir.Node]:
    return list(value.consumers())


def sizes(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """A value's shape with None for each free axis, or None where even its rank is unknown."""
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy that also gives these inner tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    present = {output.name for output in model.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present)
    return copy


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def at_least_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset_of(model) >= opset:
        return model
    try:
        raised = onnx.version_converter.convert_version(without_weights(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"The graph cannot be raised from opset {opset_of(model)} to {opset}: {error}. Export it at opset {opset}."
        ) from None
    del raised.functions[:]
    raised.functions.extend(model.functions)
    for entry in (entry for function in raised.functions for entry in function.opset_import if not entry.domain):
        entry.version = opset
    raised.ir_version = max(raised.ir_version, onnx.helper.find_min_ir_version_for(raised.opset_import, True))
    return put_back(raised, weights_of(model))


def weight_files(path: Path) -> list[str]:
    """The files beside an ONNX file that hold its weights."""
    tensors = onnx.external_data_helper._get_all_tensors(onnx.load_model_from_string(path.read_bytes()))
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})
