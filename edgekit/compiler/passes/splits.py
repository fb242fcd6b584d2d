"""Removing layers that only move data, by rewriting the weights of the Conv next to them."""

from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler.passes.layers import Convolution, activated, activation_after, slices_of
from edgekit.compiler.passes.rewriting import node_rewrite


@node_rewrite
def remove_splits(node: ir.Node) -> bool:
    """A Conv whose activated channels are only read in parts becomes one Conv a part."""
    if not (conv := Convolution.of(node)):
        return False
    activation = activation_after(conv.output)
    whole = activation[-1].outputs[0] if activation else conv.output
    parts = _channel_parts(whole, len(conv.weights))
    if not parts or sum(len(conv.weights[channels]) for channels in parts.values()) > len(conv.weights):
        return False
    for index, (part, channels) in enumerate(parts.items()):
        output = conv.rebuilt(f"part{index}", node.inputs[0], conv.weights[channels], conv.bias[channels])
        graphs.replace_value(part, activated(activation, conv.output, output))
    return True


def _channel_parts(whole: ir.Value, channels: int) -> dict[ir.Value, slice]:
    parts: dict[ir.Value, slice] = {}
    for reader in graphs.readers(whole):
        if (taken := slices_of(reader)) and set(taken) == {1}:
            parts[reader.outputs[0]] = taken[1]
        elif reader.op_type == "Split" and reader.attributes.get_int("axis", 0) in (1, -3):
            widths = [(graphs.sizes(part) or (0, 0))[1] or 0 for part in reader.outputs]
            if sum(widths) != channels:
                return {}
            for part, (start, stop) in zip(reader.outputs, pairwise(accumulate(widths, initial=0)), strict=True):
                parts[part] = slice(start, stop)
        else:
            return {}
    return {} if whole.is_graph_output() else parts


@node_rewrite
def remove_slicing_stem(node: ir.Node) -> bool:
    """A Conv on the four interleaved quarters of a picture is a Conv of twice the size and stride on the picture."""
    conv = Convolution.of(node)
    concat = node.inputs[0].producer() if conv and node.inputs[0] is not None else None
    if not conv or concat is None or concat.op_type != "Concat" or concat.attributes.get_int("axis") not in (1, -3):
        return False
    quarters = [quarter for value in concat.inputs if (quarter := _quarter(value))]
    if len(quarters) != len(concat.inputs) or len({picture for picture, _, _ in quarters}) != 1:
        return False
    if len(quarters) != 4 or conv.setting("dilations") != [1, 1]:
        return False
    filters, channels, height, width = conv.weights.shape
    weights = np.zeros((filters, channels // 4, 2 * height, 2 * width), conv.weights.dtype)
    for (_, row, column), part in zip(quarters, np.split(conv.weights, 4, axis=1), strict=True):
        weights[:, :, row::2, column::2] += part
    doubled = {name: [2 * size for size in conv.setting(name)] for name in ("strides", "pads")}
    graphs.replace_value(conv.output, conv.rebuilt("stem", quarters[0][0], weights, conv.bias, **doubled))
    return True


def _quarter(value: ir.Value | None) -> tuple[ir.Value, int, int] | None:
    """The picture of which this is every second row and column, and the first of each."""
    first: dict[int, int] = {}
    while value is not None and len(first) < 2 and (node := value.producer()) and (taken := slices_of(node)):
        value = node.inputs[0]
        for axis, part in taken.items():
            size = (graphs.sizes(value) or ())[axis] or 0
            if axis in first or size % 2 or range(size)[part] not in (range(0, size, 2), range(1, size, 2)):
                return None
            first[axis] = part.indices(size)[0]
    return (value, first[2], first[3]) if value is not None and set(first) == {2, 3} else None
