"""Convolving before upsampling, where there are a quarter as many cells."""

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler.passes.layers import Convolution
from edgekit.compiler.passes.rewriting import node_rewrite


@node_rewrite
def convolve_before_upsampling(node: ir.Node) -> bool:
    """A 1x1 Conv of an upsampled map joined to another is the sum of a Conv on each, and the first can run small."""
    conv = Convolution.of(node)
    if not conv or conv.weights.shape[2:] != (1, 1) or conv.setting("strides") != [1, 1] or any(conv.setting("pads")):
        return False
    concat = node.inputs[0].producer() if node.inputs[0] is not None else None
    if concat is None or concat.op_type != "Concat" or concat.attributes.get_int("axis") not in (1, -3):
        return False
    widths = [(graphs.sizes(value) or (0, 0))[1] or 0 for value in concat.inputs]
    upsampled = [_is_upsampled(value) for value in concat.inputs]
    if sorted(upsampled) != [False, True] or not all(widths):
        return False
    small = upsampled.index(True)
    resize, weights = graphs.producer(concat.inputs[small]), np.split(conv.weights, widths[:1], axis=1)
    assert node.graph is not None
    coarse = conv.rebuilt("coarse", resize.inputs[0], weights[small], None)
    fine = conv.rebuilt("fine", concat.inputs[1 - small], weights[1 - small], conv.bias)
    inputs = [coarse, *resize.inputs[1:]]
    enlarged = graphs.add_node(node.graph, f"{coarse.name}.enlarged", "Resize", inputs, **graphs.attributes_of(resize))
    graphs.replace_value(conv.output, graphs.add_node(node.graph, f"{fine.name}.sum", "Add", [fine, enlarged]))
    return True


def _is_upsampled(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    scales = graphs.operand(node, 2) if node is not None and node.op_type == "Resize" else None
    return scales is not None and scales.size == 4 and all(scales[:2] == 1) and all(scales[2:] > 1)
