"""Giving a graph with baked-in shapes another input size or a free batch axis.

The new shapes are followed from node to node. Wherever a constant could stand for the old size in a way that cannot be
told from the graph, the rewrite stops and says where.
"""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler import fusion, legacy
from edgekit.compiler.passes.layers import POINTWISE, slices_of
from edgekit.errors import ModelError

Shape = tuple[int, ...]

_ANY_SIZE = POINTWISE | frozenset(
    """
    AveragePool BatchNormalization Concat Conv ConvTranspose DepthToSpace DequantizeLinear Einsum Flatten Gather Gemm
    GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization LayerNormalization LpNormalization MatMul
    MaxPool Pad QuantizeLinear ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Reshape Resize Slice Softmax
    SpaceToDepth Split Squeeze Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_LARGEST_FIXED_POOL_STRIDE = 4
_LARGEST_SHAPE_OPERAND = 16


class _Factor(NamedTuple):
    """A height, width or batch that a Reshape has merged into a longer axis."""

    outer: int  # the product of the old sizes before it
    old: int
    new: int


def with_input_shapes(source: onnx.ModelProto, inputs: Mapping[str, Shape], *, free_batch: bool) -> onnx.ModelProto:
    """With `free_batch`, only the batch differs in `inputs`, and the result takes any. The caller must test that."""
    model = legacy.edit(source)
    graph = model.graph
    new = {value: inputs[str(value.name)] for value in graph.inputs}
    merged: dict[tuple[int, int], set[tuple[_Factor, ...]]] = {}
    for node in list(graph):
        if all(value not in new or new[value] == graphs.sizes(value) for value in node.inputs):
            continue
        if not free_batch:
            _check_takes_any_size(node, new)
        if node.op_type == "Reshape":
            target = _reshaped(node, new, merged)
            pairs = zip(_old(node.outputs[0]), target, strict=True)
            graphs.set_operand(node, 1, np.array([-1 if free_batch and was != now else now for was, now in pairs]))
        elif node.op_type == "Resize":
            _resize_by_scale(node)
        elif node.op_type == "Slice":
            _slice_to_the_end(node, new)
        new |= _inferred(node, new, legacy.opset_of(source))
    for value in (*graph.inputs, *graph.outputs):
        shape = new.get(value) or _old(value)
        value.shape = ir.Shape(("batch", *shape[1:]) if free_batch else shape)
    return legacy.finish(model)


def _stop(node: ir.Node, cause: str) -> ModelError:
    return ModelError(f"the {node.op_type} {node.name or node.outputs[0].name!r} {cause}")


def _old(value: ir.Value | None) -> Shape:
    shape = graphs.sizes(value)
    if shape is None or None in shape:
        raise ModelError(f"the shape of {value and value.name!r} is not known")
    return tuple(size or 0 for size in shape)


def _changed_axes(node: ir.Node, new: Mapping[ir.Value, Shape]) -> dict[int, int]:
    """The old size of each axis of the node's first input that changes."""
    old = _old(value := node.inputs[0])
    now = new.get(value, old) if value is not None else old
    return {axis: size for axis, size in enumerate(old) if size != now[axis]}


def _check_takes_any_size(node: ir.Node, new: Mapping[ir.Value, Shape]) -> None:
    if node.domain and fusion.takes_any_size(ir.serde.serialize_node(node)):
        return
    if node.domain or node.op_type not in _ANY_SIZE or "output_shape" in node.attributes:
        raise _stop(node, "may depend on the input's size")
    changed, settings = _changed_axes(node, new), graphs.attributes_of(node)
    if node.op_type in ("Split", "Gather") and settings.get("axis", 0) % len(_old(node.inputs[0])) in changed:
        raise _stop(node, "picks fixed rows or columns")
    if node.op_type == "ReduceSum" and not any(value in new for value in node.inputs[1:]):
        axes = graphs.operand(node, 1)
        if axes is None or any(axis % len(_old(node.inputs[0])) in changed for axis in axes):
            raise _stop(node, "sums over the picture, and a constant may hold its area")
    if node.op_type in ("AveragePool", "MaxPool") and not any(settings.get("pads", ())):
        whole = any(axis > 1 and settings["kernel_shape"][axis - 2] >= size for axis, size in changed.items())
        if whole or max(settings.get("strides", [1])) > _LARGEST_FIXED_POOL_STRIDE:
            raise _stop(node, "has a window that was fitted to the old size")


def _reshaped(
    node: ir.Node, new: Mapping[ir.Value, Shape], merged: dict[tuple[int, int], set[tuple[_Factor, ...]]]
) -> Shape:
    """Each changed size must land whole in one axis of the result. Axes that were merged before may come apart."""
    source = node.inputs[0]
    if source is None or source not in new or graphs.operand(node, 1) is None:
        raise _stop(node, "has a computed shape")
    before, after = _old(source), _old(node.outputs[0])
    starts, edges = (list(accumulate(shape, mul, initial=1)) for shape in (before, after))
    landed: list[list[_Factor]] = [[] for _ in after]
    for axis, size in _changed_axes(node, new).items():
        layouts = merged.get((size, new[source][axis]), {(_Factor(1, size, new[source][axis]),)})
        found = {tuple(_land(node, factor, starts[axis], edges) for factor in layout) for layout in layouts}
        if len({tuple(sorted((index, f.old, f.new) for index, f in places)) for places in found}) > 1:
            raise _stop(node, "could take its rows and columns in either order")
        for index, factor in min(found):
            landed[index].append(factor)
    target = list(after)
    for index, factors in enumerate(landed):
        for factor in factors:
            target[index] = target[index] // factor.old * factor.new
        if factors and factors != [_Factor(1, after[index], target[index])]:
            merged.setdefault((after[index], target[index]), set()).add(tuple(factors))
    return tuple(target)


def _land(node: ir.Node, factor: _Factor, start: int, edges: list[int]) -> tuple[int, _Factor]:
    """The axis of the result that holds a factor, and the factor's place in it."""
    first = start * factor.outer
    axes = [i for i in range(len(edges) - 1) if first % edges[i] == 0 and edges[i + 1] % (first * factor.old) == 0]
    if not axes:
        raise _stop(node, "cuts the picture into windows")
    # A batch of one fits in several places: an axis of its own comes first, then the axis that it leads.
    axis = min(axes, key=lambda i: (edges[i + 1] != edges[i], edges[i] != first))
    return axis, factor._replace(outer=first // edges[axis])


def _resize_by_scale(node: ir.Node) -> None:
    if len(node.inputs) < 4 or node.inputs[3] is None:
        return
    scales = np.divide(_old(node.outputs[0]), _old(node.inputs[0]))
    if (scales % 1).any() or "axes" in node.attributes:
        raise _stop(node, "goes to a fixed size")
    graphs.set_operand(node, 2, scales.astype(np.float32))
    node.resize_inputs(3)


def _slice_to_the_end(node: ir.Node, new: Mapping[ir.Value, Shape]) -> None:
    taken, changed = slices_of(node), _changed_axes(node, new)
    if taken is None:
        raise _stop(node, "has computed bounds")
    if any(not (0 <= part.start < part.step and part.stop >= changed[a]) for a, part in taken.items() if a in changed):
        raise _stop(node, "picks a fixed part of an axis that changes")
    ends = graphs.operand(node, 2)
    assert ends is not None
    graphs.set_operand(node, 2, np.where([axis in changed for axis in taken], np.iinfo(ends.dtype).max, ends))


def _inferred(node: ir.Node, new: Mapping[ir.Value, Shape], opset: int) -> dict[ir.Value, Shape]:
    if node.domain:
        shapes = [new.get(value) or _old(value) for value in node.inputs if value is not None]
        if shape := fusion.output_shape(ir.serde.serialize_node(node), shapes):
            return {node.outputs[0]: shape}
        raise _stop(node, "is not a standard operator")
    inputs = {str(value.name): value for value in node.inputs if value is not None}
    types = {n: onnx.helper.make_tensor_type_proto(int(v.dtype or 0), new.get(v) or _old(v)) for n, v in inputs.items()}
    constants = {
        name: onnx.numpy_helper.from_array(array, name)
        for name, value in inputs.items()
        if (array := graphs.constant(value)) is not None and array.size <= _LARGEST_SHAPE_OPERAND
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, constants)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        raise _stop(node, "has an input that fits only the old size") from None
    return {
        value: tuple(size.dim_value for size in found[value.name].tensor_type.shape.dim)
        for value in node.outputs
        if value.name
    }
