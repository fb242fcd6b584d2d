"""Recognising and rebuilding the small patterns that several passes work on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs

POINTWISE = frozenset(
    """
    Abs Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mish Mul Neg PRelu Pow
    Reciprocal Relu Selu Sigmoid Softplus Sqrt Sub Sum Swish Tanh
    """.split()  # noqa: SIM905
)


class Convolution(NamedTuple):
    """An ungrouped 2-D Conv with constant weights."""

    node: ir.Node
    weights: NDArray[Any]
    bias: NDArray[Any]

    @classmethod
    def of(cls, node: ir.Node | None) -> "Convolution | None":
        if node is None or node.op_type != "Conv" or node.domain or node.attributes.get_int("group", 1) != 1:
            return None
        weights = graphs.operand(node, 1)
        if weights is None or weights.ndim != 4 or node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
            return None
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        bias = graphs.operand(node, 2) if has_bias else np.zeros(len(weights), weights.dtype)
        return None if bias is None else cls(node, weights, bias)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    def setting(self, name: str) -> list[int]:
        """The strides, dilations or pads."""
        return list(self.node.attributes.get_ints(name, [0] * 4 if name == "pads" else [1, 1]))

    def rebuilt(
        self, suffix: str, source: ir.Value | None, weights: NDArray[Any], bias: NDArray[Any] | None, **changes: Any
    ) -> ir.Value:
        """The output of a new Conv like this one."""
        graph, name = self.node.graph, f"{self.output.name}.{suffix}"
        assert graph is not None
        inputs = [source, graphs.add_constant(graph, f"{name}.weights", weights)]
        if bias is not None:
            inputs.append(graphs.add_constant(graph, f"{name}.bias", bias))
        settings = graphs.attributes_of(self.node) | {"kernel_shape": list(weights.shape[2:])} | changes
        return graphs.add_node(graph, name, "Conv", inputs, **settings)


def activation_after(start: ir.Value) -> list[ir.Node]:
    """The nodes, in order, of the longest function of `start` and scalars alone that nothing else looks into."""
    nodes: list[ir.Node] = []
    values, closed = [start], 0
    while True:
        waiting = [reader for value in values for reader in graphs.readers(value) if reader not in nodes]
        ready = next((node for node in waiting if _is_function_of(node, values)), None)
        if ready is None or values[-1].is_graph_output():
            return nodes[:closed]
        nodes.append(ready)
        if all(reader in nodes for value in values for reader in graphs.readers(value)):
            closed = len(nodes)
        values.append(ready.outputs[0])


def _is_function_of(node: ir.Node, values: Sequence[ir.Value]) -> bool:
    return node.op_type in POINTWISE and all(
        value is None or value in values or ((array := graphs.constant(value)) is not None and array.size == 1)
        for value in node.inputs
    )


def activated(activation: Sequence[ir.Node], old: ir.Value, new: ir.Value) -> ir.Value:
    """The result of a copy of the activation of `old` that reads `new`."""
    copies: dict[ir.Value | None, ir.Value] = {old: new}
    result = new
    for node in activation:
        assert node.graph is not None
        inputs = [copies.get(value, value) for value in node.inputs]
        name = f"{new.name}.{node.op_type}{len(copies)}"
        result = graphs.add_node(node.graph, name, node.op_type, inputs, **graphs.attributes_of(node))
        copies[node.outputs[0]] = result
    return result


def slices_of(node: ir.Node) -> dict[int, slice] | None:
    """What a Slice with constant bounds takes, by axis."""
    shape = graphs.sizes(node.inputs[0]) if node.op_type == "Slice" else None
    if shape is None or any(value is not None and graphs.constant(value) is None for value in node.inputs[1:]):
        return None
    starts, ends, axes, steps = (graphs.operand(node, index) for index in range(1, 5))
    if starts is None or ends is None:
        return None
    return {
        int(index if axes is None else axes[index]) % len(shape): slice(
            int(starts[index]), int(ends[index]), 1 if steps is None else int(steps[index])
        )
        for index in range(len(starts))
    }
