"""Running a head's twin branches as one.

Convs that read the same tensor become one wider Conv, and the layers after them one grouped Conv each. Siblings whose
results would have to be split again stay apart: the copies cost TensorRT more kernels than the merge saves.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler.passes.layers import Convolution, activated, activation_after
from edgekit.compiler.passes.rewriting import node_rewrite


@node_rewrite
def merge_siblings(node: ir.Node) -> bool:
    conv = Convolution.of(node)
    if not conv or (merged := node.inputs[0]) is None:
        return False
    twins = [other for other in _convs_reading(merged) if _kind(other) == _kind(conv)]
    stages = [twins]
    if len(twins) < 2 or twins[0].node is not node:
        return False
    while not all(map(_ends_in_outputs, stages[-1])):
        following = [_convs_reading(_result(one)) for one in stages[-1]]
        if any(
            len(convs) != 1 or len(_result(one).uses()) != 1 for one, convs in zip(stages[-1], following, strict=True)
        ):
            return False
        stages.append([convs[0] for convs in following])
        if any(
            _kind(one) != _kind(stages[-1][0]) or _result(one).is_graph_output() for one in (*stages[-1], *stages[-2])
        ):
            return False
    for stage in stages:
        merged = _merged(stage, merged, groups=1 if stage is twins else len(stage))
    for index, last in enumerate(stages[-1]):
        for reader in _convs_reading(_result(last)):
            parts = [reader.weights * (other == index) for other in range(len(twins))]
            widened = reader.rebuilt("widened", merged, np.concatenate(parts, axis=1), reader.bias)
            graphs.replace_value(reader.output, widened)
    return True


def _merged(convs: Sequence[Convolution], source: ir.Value, groups: int) -> ir.Value:
    weights, bias = np.concatenate([one.weights for one in convs]), np.concatenate([one.bias for one in convs])
    output = convs[0].rebuilt("merged", source, weights, bias, group=groups)
    return activated(activation_after(convs[0].output), convs[0].output, output)


def _convs_reading(value: ir.Value) -> list[Convolution]:
    return [conv for reader in graphs.readers(value) if (conv := Convolution.of(reader))]


def _result(conv: Convolution) -> ir.Value:
    activation = activation_after(conv.output)
    return activation[-1].outputs[0] if activation else conv.output


def _ends_in_outputs(conv: Convolution) -> bool:
    """Only 1x1 output layers read it. They are cheap enough to read the twin's channels too, with zero weights."""
    result = _result(conv)
    last = [one for one in _convs_reading(result) if one.weights.shape[2:] == (1, 1) and _result(one).is_graph_output()]
    return 0 < len(last) == len(result.uses()) and not result.is_graph_output()


def _kind(conv: Convolution) -> object:
    """Equal for Convs that differ only in their weights' values, activation included."""
    activation = activation_after(conv.output)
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
