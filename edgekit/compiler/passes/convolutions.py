"""Exact rewrites that move work into a Conv's weights, so that fewer or cheaper layers run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs
from edgekit.bundle import Recipe
from edgekit.compiler.network import Network
from edgekit.compiler.passes.rewriting import Pass

_HALF_ROUNDING = 2.0**-11


class Convolution(NamedTuple):
    """An ungrouped 2-D Conv with constant weights."""

    node: ir.Node
    weights: NDArray[Any]
    bias: NDArray[Any]

    @classmethod
    def of(cls, node: ir.Node | None) -> "Convolution | None":
        """Return the node as a Convolution, or None if it is not one."""
        if node is None or not graphs.is_op(node, "Conv") or node.attributes.get_int("group", 1) != 1:
            return None
        weights = graphs.operand(node, 1)
        if weights is None or weights.ndim != 4 or node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
            return None
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        bias = graphs.operand(node, 2) if has_bias else np.zeros(len(weights), weights.dtype)
        return None if bias is None else cls(node, weights, bias)

    @property
    def output(self) -> ir.Value:
        """The Conv's own output."""
        return self.node.outputs[0]

    @property
    def result(self) -> ir.Value:
        """The output of the activation that follows, or the Conv's own if none does."""
        return graphs.activation_output(self.output)

    def setting(self, name: str) -> list[int]:
        """Return the strides, dilations or pads."""
        return list(self.node.attributes.get_ints(name, [0] * 4 if name == "pads" else [1, 1]))

    def rebuilt(
        self, suffix: str, source: ir.Value | None, weights: NDArray[Any], bias: NDArray[Any] | None, **changes: Any
    ) -> ir.Value:
        """Add a Conv like this one, with another input, weights and attributes, and return its output."""
        graph, name = self.node.graph, f"{self.output.name}.{suffix}"
        assert graph is not None
        inputs = [source, graphs.add_constant(graph, f"{name}.weights", weights)]
        if bias is not None:
            inputs.append(graphs.add_constant(graph, f"{name}.bias", bias))
        settings = graphs.attributes_of(self.node) | {"kernel_shape": list(weights.shape[2:])} | changes
        return graphs.add_node(graph, name, "Conv", inputs, **settings)

    def activated(self, value: ir.Value) -> ir.Value:
        """Apply a copy of this Conv's activation to another value, and return the result."""
        op, copies = graphs.NodeBuilder(value), {self.output: value}
        for node in graphs.activation_after(self.output):
            inputs = [one and copies.get(one, one) for one in node.inputs]
            value = copies[node.outputs[0]] = getattr(op, node.op_type)(*inputs, **graphs.attributes_of(node))
        return value


def _for_each_conv(rewrite: Callable[[Convolution], bool]) -> Pass:
    """Make a pass of a function that takes one Conv and says whether it changed the graph."""

    @wraps(rewrite)
    def run(network: Network) -> Network:
        model = graphs.edit(network.model)
        changes = [rewrite(conv) for node in list(model.graph) if (conv := Convolution.of(node))]
        return replace(network, model=graphs.finish(model)) if any(changes) else network

    return run


def _joined_channels(conv: Convolution) -> Sequence[ir.Value | None]:
    """Return the inputs of the Concat of channels that a Conv reads, or none if it reads something else."""
    node = source.producer() if (source := conv.node.inputs[0]) else None
    is_concat = node is not None and graphs.is_op(node, "Concat") and node.attributes.get_int("axis") in (1, -3)
    return node.inputs if node is not None and is_concat else ()


@_for_each_conv
def remove_splits(conv: Convolution) -> bool:
    """Replace a Conv whose activated channels are only read in parts with one Conv for each part."""
    parts = _channel_parts(conv.result, len(conv.weights))
    if not parts or sum(len(conv.weights[channels]) for channels in parts.values()) > len(conv.weights):
        return False
    for index, (part, channels) in enumerate(parts.items()):
        output = conv.rebuilt(f"part{index}", conv.node.inputs[0], conv.weights[channels], conv.bias[channels])
        graphs.replace_value(part, conv.activated(output))
    return True


def _channel_parts(whole: ir.Value, channels: int) -> dict[ir.Value, slice]:
    parts: dict[ir.Value, slice] = {}
    for reader in whole.consumers():
        if (taken := graphs.slices_of(reader)) and set(taken) == {1}:
            parts[reader.outputs[0]] = taken[1]
        elif reader.op_type == "Split" and reader.attributes.get_int("axis", 0) in (1, -3):
            widths = [graphs.channels(part) for part in reader.outputs]
            if sum(widths) != channels:
                return {}
            for part, (start, stop) in zip(reader.outputs, pairwise(accumulate(widths, initial=0)), strict=True):
                parts[part] = slice(start, stop)
        else:
            return {}
    return {} if whole.is_graph_output() else parts


@_for_each_conv
def remove_slicing_stem(conv: Convolution) -> bool:
    """Replace a Conv on an image's four interleaved quarters (YOLO's Focus) with one of twice the size and stride."""
    joined = _joined_channels(conv)
    quarters = [quarter for value in joined if (quarter := _quarter(value))]
    if len(joined) != 4 or len(quarters) != 4 or len({image for image, _, _ in quarters}) != 1:
        return False
    if conv.setting("dilations") != [1, 1]:
        return False
    filters, channels, height, width = conv.weights.shape
    weights = np.zeros((filters, channels // 4, 2 * height, 2 * width), conv.weights.dtype)
    for (_, row, column), part in zip(quarters, np.split(conv.weights, 4, axis=1), strict=True):
        weights[:, :, row::2, column::2] += part
    doubled = {name: [2 * size for size in conv.setting(name)] for name in ("strides", "pads")}
    graphs.replace_value(conv.output, conv.rebuilt("stem", quarters[0][0], weights, conv.bias, **doubled))
    return True


def _quarter(value: ir.Value | None) -> tuple[ir.Value, int, int] | None:
    """Return the image of which a value is every second row and column, with the first row and column taken."""
    first: dict[int, int] = {}
    while value is not None and len(first) < 2 and (node := value.producer()) and (taken := graphs.slices_of(node)):
        value = node.inputs[0]
        for axis, part in taken.items():
            size = (graphs.sizes(value) or ())[axis] or 0
            if axis in first or size % 2 or range(size)[part] not in (range(0, size, 2), range(1, size, 2)):
                return None
            first[axis] = part.indices(size)[0]
    return (value, first[2], first[3]) if value is not None and set(first) == {2, 3} else None


@_for_each_conv
def convolve_before_upsampling(conv: Convolution) -> bool:
    """Split a 1x1 Conv of an upsampled map and another map in two, so that the first runs before the upsampling."""
    if conv.weights.shape[2:] != (1, 1) or conv.setting("strides") != [1, 1] or any(conv.setting("pads")):
        return False
    joined = _joined_channels(conv)
    widths, upsampled = [*map(graphs.channels, joined)], [*map(_is_upsampled, joined)]
    if sorted(upsampled) != [False, True] or not all(widths):
        return False
    small, op = upsampled.index(True), graphs.NodeBuilder(conv.output)
    resize, weights = graphs.producer(joined[small]), np.split(conv.weights, widths[:1], axis=1)
    coarse = conv.rebuilt("coarse", resize.inputs[0], weights[small], None)
    fine = conv.rebuilt("fine", joined[1 - small], weights[1 - small], conv.bias)
    enlarged = op.Resize(coarse, *resize.inputs[1:], **graphs.attributes_of(resize))
    graphs.replace_value(conv.output, op.Add(fine, enlarged))
    return True


def _is_upsampled(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    scales = graphs.operand(node, 2) if node is not None and node.op_type == "Resize" else None
    return scales is not None and scales.size == 4 and all(scales[:2] == 1) and all(scales[2:] > 1)


@_for_each_conv
def merge_siblings(conv: Convolution) -> bool:
    """Run a head's parallel branches as one.

    Convs that read the same tensor become one wider Conv, and the layers after them one grouped Conv each. Siblings
    whose results would have to be split again stay apart: the copies cost TensorRT more kernels than the merge saves.
    """
    if (merged := conv.node.inputs[0]) is None:
        return False
    siblings = [other for other in _convs_reading(merged) if _structure(other) == _structure(conv)]
    if len(siblings) < 2 or siblings[0].node is not conv.node:
        return False
    stages = [siblings]
    while not all(map(_ends_in_outputs, last := stages[-1])):
        following = [reader for one in last for reader in _convs_reading(one.result) if len(one.result.uses()) == 1]
        if len(following) != len(last) or any(
            _structure(one) != _structure(following[0]) or one.result.is_graph_output() for one in (*following, *last)
        ):
            return False
        stages.append(following)
    for stage in stages:
        weights, bias = np.concatenate([one.weights for one in stage]), np.concatenate([one.bias for one in stage])
        groups = 1 if stage is siblings else len(stage)
        merged = stage[0].activated(stage[0].rebuilt("merged", merged, weights, bias, group=groups))
    for index, branch in enumerate(stages[-1]):
        for reader in _convs_reading(branch.result):
            parts = [reader.weights * (other == index) for other in range(len(siblings))]
            widened = reader.rebuilt("widened", merged, np.concatenate(parts, axis=1), reader.bias)
            graphs.replace_value(reader.output, widened)
    return True


def _convs_reading(value: ir.Value) -> list[Convolution]:
    return [conv for reader in value.consumers() if (conv := Convolution.of(reader))]


def _ends_in_outputs(conv: Convolution) -> bool:
    """Tell whether only 1x1 output layers read a Conv. They are cheap enough to read a sibling's channels too."""
    result = conv.result
    last = [one for one in _convs_reading(result) if one.weights.shape[2:] == (1, 1) and one.result.is_graph_output()]
    return 0 < len(last) == len(result.uses()) and not result.is_graph_output()


def _structure(conv: Convolution) -> object:
    """Return something that is equal for Convs that, with their activations, differ only in their weights' values."""
    activation = graphs.activation_after(conv.output)
    places = {value: index for index, value in enumerate([conv.output, *(node.outputs[0] for node in activation)])}
    steps = [
        (
            node.op_type,
            graphs.attributes_of(node),
            [(places.get(v), repr(graphs.constant(v))) for v in node.inputs if v],
        )
        for node in activation
    ]
    return conv.weights.shape, [conv.setting(name) for name in ("strides", "pads", "dilations")], steps


def fold_normalisation(network: Network) -> Network:
    """Move a graph's leading arithmetic into the recipe, and the recipe's `std` into the first Conv, where exact."""
    model = graphs.edit(network.model)
    inputs, nodes = {value.name: value for value in model.graph.inputs}, len(model.graph)
    recipes = tuple(
        _fold_into_conv(inputs[recipe.input], _absorb_arithmetic(inputs[recipe.input], recipe))
        for recipe in network.spec.recipes
    )
    if recipes == network.spec.recipes and len(model.graph) == nodes:
        return network
    return replace(network, model=graphs.finish(model), spec=network.spec.with_recipes(recipes))


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _absorb_arithmetic(image: ir.Value, recipe: Recipe) -> Recipe:
    while (node := _only_reader(image)) and graphs.is_op(node, "Add", "Sub", "Mul", "Div"):
        if node.outputs[0].is_graph_output():
            break
        index = int(node.inputs[0] is image)
        values = _per_channel(graphs.operand(node, index), recipe)
        scales = node.op_type in ("Mul", "Div")
        if values is None or (node.op_type in ("Sub", "Div") and index == 0) or (scales and values.min() <= 0):
            break
        mean, std = np.array(recipe.mean), np.array(recipe.std)
        if scales:
            std = std / values if node.op_type == "Mul" else std * values
        else:
            mean = mean - values * std if node.op_type == "Add" else mean + values * std
        recipe = replace(recipe, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        node.outputs[0].replace_all_uses_with(image)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    return recipe


def _per_channel(array: NDArray[Any] | None, recipe: Recipe) -> NDArray[np.float64] | None:
    shape = (1, recipe.channels, 1, 1) if recipe.layout == "nchw" else (1, 1, 1, recipe.channels)
    if array is None or (array.size > 1 and array.shape != shape[-array.ndim :]):
        return None
    return np.broadcast_to(array.ravel(), recipe.channels).astype(np.float64)


def _fold_into_conv(image: ir.Value, recipe: Recipe) -> Recipe:
    conv = Convolution.of(_only_reader(image))
    if not conv or recipe.layout != "nchw":
        return recipe
    weights = conv.weights / np.reshape(recipe.std, (-1, 1, 1))
    with np.errstate(over="ignore"):
        if np.linalg.norm(weights.astype(np.float16) - weights) > _HALF_ROUNDING * np.linalg.norm(weights):
            return recipe
    graphs.set_operand(conv.node, 1, weights.astype(np.float32))
    # The mean stays in the recipe: a Conv pads with zeros, which stand for the mean only once it is subtracted.
    return replace(recipe, std=(1.0,) * recipe.channels)
