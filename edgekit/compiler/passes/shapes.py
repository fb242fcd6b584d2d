"""Giving a graph with baked-in shapes another input size or a free batch axis.

The new shapes are followed from node to node. Wherever a constant could stand for the old size in a way that cannot be
told from the graph, the rewrite stops and says where.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler.network import Network, Samples
from edgekit.errors import ModelError, VerificationError
from edgekit.layers import variants

Shape = tuple[int, ...]

_ANY_SIZE = graphs.POINTWISE | frozenset(
    """
    AveragePool BatchNormalization Concat Conv ConvTranspose DepthToSpace DequantizeLinear Einsum Flatten Gather Gemm
    GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization LayerNormalization LpNormalization MatMul
    MaxPool Pad QuantizeLinear ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Reshape Resize Slice Softmax
    SpaceToDepth Split Squeeze Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_LARGEST_FIXED_POOL_STRIDE = 4
_LARGEST_SHAPE_OPERAND = 16
_TRACED_BATCH = 101  # a prime, which no other size is mistaken for
_LARGEST_CHECKED_BATCH = 3


class _Factor(NamedTuple):
    """A height, width or batch that a Reshape has merged into a longer axis."""

    outer: int  # the product of the old sizes before it
    old: int
    new: int


def fix_batch(network: Network) -> Network:
    """Set a free batch axis to 1, which lets the simplifier fold every shape."""
    if network.fixed_batch:
        return network
    model = graphs.finish(network.model.clone())
    for value in (*graphs.model_inputs(model), *model.graph.outputs):
        if value.shape:
            value.shape = ir.Shape([1, *value.shape[1:]])
    return replace(network, model=model, spec=replace(network.spec, batch=1))


def free_batch(network: Network, batch: int) -> Network:
    """Make a network take any number of samples up to `batch`. `check_independent` must confirm that it does."""
    model = network.model
    if fixed := network.fixed_batch:
        shapes = {one.input: (fixed * _TRACED_BATCH, *one.shape) for one in network.spec.inputs}
        model = with_input_shapes(model, shapes, free_batch=True)
    return replace(network, model=model, spec=replace(network.spec, batch=batch))


def check_independent(network: Network, samples: Samples) -> None:
    """Raise VerificationError unless each sample in a batch of different ones gets the outputs that it gets alone."""
    count = network.fixed_batch or min(network.spec.batch, _LARGEST_CHECKED_BATCH)
    batch = [samples[index % len(samples)] for index in range(count)]
    together = network.run_feed(network.feed(batch))
    for name, tensor in together.items():
        if len(tensor) != count:
            raise VerificationError(f"its output {name!r} has the shape {tensor.shape} for a batch of {count}")
    rows = [{name: tensor[index] for name, tensor in together.items()} for index in range(count)]
    network.task.comparator.compare_outputs([network.run(sample) for sample in batch], rows).require()


def with_input_shapes(source: ir.Model, inputs: Mapping[str, Shape], *, free_batch: bool) -> ir.Model:
    """Return a model that takes inputs of these shapes, or raise ModelError with the node that prevents it.

    With `free_batch`, only the batch differs in `inputs`, and the result takes any batch.
    """
    model = graphs.edit(source)
    graph = model.graph
    new = {value: inputs[str(value.name)] for value in graph.inputs}
    merged: dict[tuple[int, int], set[tuple[_Factor, ...]]] = {}
    for node in list(graph):
        if all(value not in new or new[value] == graphs.sizes(value) for value in node.inputs):
            continue
        if not free_batch:
            _check_takes_any_size(node, new)
        if node.op_type == "Flatten" and free_batch:
            _reshaped(node, new, merged)  # it needs no change, but a later Reshape may take the batch out again
        elif node.op_type == "Reshape":
            target = _reshaped(node, new, merged)
            pairs = zip(_old(node.outputs[0]), target, strict=True)
            sizes = [-1 if free_batch and was != now else now for was, now in pairs]
            if sizes.count(-1) > 1:
                raise _refusal(node, "has the batch in more than one axis")
            graphs.set_operand(node, 1, np.array(sizes))
        elif node.op_type == "Resize":
            _resize_by_scale(node)
        elif node.op_type == "Slice":
            _slice_to_the_end(node, new)
        new |= _inferred(node, new, graphs.opset_of(model))
    for value in (*graph.inputs, *graph.outputs):
        shape = new.get(value) or _old(value)
        value.shape = ir.Shape(("batch", *shape[1:]) if free_batch else shape)
    return graphs.finish(model)


def _refusal(node: ir.Node, cause: str) -> ModelError:
    return ModelError(f"the {node.op_type} {node.name or node.outputs[0].name!r} {cause}")


def _old(value: ir.Value | None) -> Shape:
    shape = graphs.sizes(value)
    if shape is None or None in shape:
        raise ModelError(f"the shape of {value and value.name!r} is not known")
    return tuple(size or 0 for size in shape)


def _changed_axes(node: ir.Node, new: Mapping[ir.Value, Shape]) -> dict[int, int]:
    """Return the old size of each axis of the node's first input that changes."""
    old = _old(value := node.inputs[0])
    now = new.get(value, old) if value is not None else old
    return {axis: size for axis, size in enumerate(old) if size != now[axis]}


def _check_takes_any_size(node: ir.Node, new: Mapping[ir.Value, Shape]) -> None:
    if node.domain and variants.takes_any_size(node):
        return
    if node.domain or node.op_type not in _ANY_SIZE or "output_shape" in node.attributes:
        raise _refusal(node, "may depend on the input's size")
    changed, settings = _changed_axes(node, new), graphs.attributes_of(node)
    if node.op_type in ("Split", "Gather") and settings.get("axis", 0) % len(_old(node.inputs[0])) in changed:
        raise _refusal(node, "picks fixed rows or columns")
    if node.op_type == "ReduceSum" and not any(value in new for value in node.inputs[1:]):
        axes = graphs.operand(node, 1)
        if axes is None or any(axis % len(_old(node.inputs[0])) in changed for axis in axes):
            raise _refusal(node, "sums over the image, and a constant may hold its area")
    if node.op_type in ("AveragePool", "MaxPool") and not any(settings.get("pads", ())):
        whole = any(axis > 1 and settings["kernel_shape"][axis - 2] >= size for axis, size in changed.items())
        if whole or max(settings.get("strides", [1])) > _LARGEST_FIXED_POOL_STRIDE:
            raise _refusal(node, "has a window that was fitted to the old size")


def _reshaped(
    node: ir.Node, new: Mapping[ir.Value, Shape], merged: dict[tuple[int, int], set[tuple[_Factor, ...]]]
) -> Shape:
    """Return a Reshape's new output shape. Each changed size must go whole into one of its axes.

    `merged` records which factors each merged axis holds, by its old and new size, for a later Reshape that splits it.
    """
    source = node.inputs[0]
    if source is None or source not in new or any(graphs.constant(value) is None for value in node.inputs[1:]):
        raise _refusal(node, "has a computed shape")
    before, after = _old(source), _old(node.outputs[0])
    starts, edges = (list(accumulate(shape, mul, initial=1)) for shape in (before, after))
    placed: list[list[_Factor]] = [[] for _ in after]
    for axis, size in _changed_axes(node, new).items():
        layouts = merged.get((size, new[source][axis]), {(_Factor(1, size, new[source][axis]),)})
        found = {tuple(_place(node, factor, starts[axis], edges) for factor in layout) for layout in layouts}
        if len({tuple(sorted((index, f.old, f.new) for index, f in places)) for places in found}) > 1:
            raise _refusal(node, "could take its rows and columns in either order")
        for index, factor in min(found):
            placed[index].append(factor)
    target = list(after)
    for index, factors in enumerate(placed):
        for factor in factors:
            target[index] = target[index] // factor.old * factor.new
        if factors and factors != [_Factor(1, after[index], target[index])]:
            merged.setdefault((after[index], target[index]), set()).add(tuple(factors))
    return tuple(target)


def _place(node: ir.Node, factor: _Factor, start: int, edges: list[int]) -> tuple[int, _Factor]:
    """Return the axis of the result that holds a factor, and the factor's place in it."""
    first = start * factor.outer
    axes = [i for i in range(len(edges) - 1) if first % edges[i] == 0 and edges[i + 1] % (first * factor.old) == 0]
    if not axes:
        raise _refusal(node, "cuts the image into windows")
    # A batch of one fits in several places: an axis of its own comes first, then the axis that it leads.
    axis = min(axes, key=lambda i: (edges[i + 1] != edges[i], edges[i] != first))
    return axis, factor._replace(outer=first // edges[axis])


def _resize_by_scale(node: ir.Node) -> None:
    if len(node.inputs) < 4 or node.inputs[3] is None:
        return
    scales = np.divide(_old(node.outputs[0]), _old(node.inputs[0]))
    if (scales % 1).any() or "axes" in node.attributes:
        raise _refusal(node, "goes to a fixed size")
    graphs.set_operand(node, 2, scales.astype(np.float32))
    node.resize_inputs(3)


def _slice_to_the_end(node: ir.Node, new: Mapping[ir.Value, Shape]) -> None:
    taken, changed = graphs.slices_of(node), _changed_axes(node, new)
    if taken is None:
        raise _refusal(node, "has computed bounds")
    if any(not (0 <= part.start < part.step and part.stop >= changed[a]) for a, part in taken.items() if a in changed):
        raise _refusal(node, "picks a fixed part of an axis that changes")
    ends = graphs.operand(node, 2)
    assert ends is not None
    graphs.set_operand(node, 2, np.where([axis in changed for axis in taken], np.iinfo(ends.dtype).max, ends))


def _inferred(node: ir.Node, new: Mapping[ir.Value, Shape], opset: int) -> dict[ir.Value, Shape]:
    if node.domain:
        shapes = [new.get(value) or _old(value) for value in graphs.given_inputs(node)]
        if shape := variants.output_shape(node, shapes):
            return {node.outputs[0]: shape}
        raise _refusal(node, "is not a standard operator")
    inputs = {str(value.name): value for value in graphs.given_inputs(node)}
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
        raise _refusal(node, "has an input that fits only the old size") from None
    return {
        value: tuple(size.dim_value for size in found[value.name].tensor_type.shape.dim)
        for value in node.outputs
        if value.name
    }
