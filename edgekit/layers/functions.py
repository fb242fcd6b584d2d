"""The ONNX side of a layer: `Layer` describes it, and its body of standard operators is written with a `Builder`.

The body becomes an ONNX function. It runs anywhere, so it is both the plugin's reference and its fallback.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from edgekit.graphs import NodeBuilder

DOMAIN = "edgekit"
_FIRST_IR_WITH_FUNCTIONS = 8


class Builder(NodeBuilder):
    """Writes a layer's body, as in `op.Add(x, 0.5)`. Numbers and arrays become FP32 or INT64 constants."""

    def call(self, layer: "Layer", inputs: Sequence[Any], **attributes: Any) -> Value:
        """Record a layer's own node and return its output."""
        return self.node(layer.name, inputs, 1, layer.namespace, **attributes, **layer.plugin_attributes)[0]

    def constant(self, value: Any) -> Value:
        """Return numbers as an FP32 or INT64 constant, and a graph's value as it is."""
        if isinstance(value, Value):
            return value
        array = np.asarray(value)
        return super().constant(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))

    @staticmethod
    def reference(name: str, kind: int = ir.AttributeType.INT) -> ir.Attr:
        """Return an attribute of the layer's node, to be passed as an attribute of a node in its body."""
        return ir.RefAttr(name, name, ir.AttributeType(kind))

    def integer(self, name: str) -> Value:
        """Return an integer attribute of the layer's node as a tensor of shape [1]."""
        return self.Unsqueeze(self.Constant(value_int=self.reference(name)), [0])

    def integers(self, name: str) -> Value:
        """Return a list attribute of the layer's node as a tensor."""
        return self.Constant(value_ints=self.reference(name, ir.AttributeType.INTS))

    def number(self, name: str) -> Value:
        """Return a float attribute of the layer's node as a scalar tensor."""
        return self.Constant(value_float=self.reference(name, ir.AttributeType.FLOAT))

    def to_float(self, tensor: Value) -> Value:
        """Cast a tensor to FP32."""
        return self.Cast(tensor, to=ir.DataType.FLOAT)

    def sizes(self, tensor: Value, rank: int) -> list[Value]:
        """Return the length of each axis as a tensor of shape [1]."""
        return [self.Shape(tensor, start=axis, end=axis + 1) for axis in range(rank)]

    def reshape(self, tensor: Value, *sizes: Value | int) -> Value:
        """Reshape a tensor to a mix of fixed and computed sizes."""
        return self.Reshape(tensor, self.Concat(*map(_as_vector, sizes), axis=0))

    def part(self, tensor: Value, axis: int, start: Value | int, stop: Value | int) -> Value:
        """Slice a tensor along one axis."""
        return self.Slice(tensor, _as_vector(start), _as_vector(stop), [axis])

    def count(self, size: Value) -> Value:
        """Return the integers from 0 to size - 1."""
        return self.Range(0, self.Squeeze(size, [0]), 1)

    def scan(self, step: Callable[..., Sequence[Value]], state: Value, *sequences: Value) -> Sequence[Value]:
        """Run `step(op, state, *items)` along the first axis. It returns the next state, then any items to stack."""
        inputs = [self.new_value("item") for _ in (state, *sequences)]
        inner = Builder(prefix=f"{inputs[0].name}/")
        outputs = [inner.Identity(output) for output in step(inner, *inputs)]
        for value in (*inputs, *outputs):
            value.dtype = ir.DataType.FLOAT
        body = ir.Graph(inputs, outputs, nodes=inner.nodes, name=inputs[0].name)
        return self.node("Scan", [state, *sequences], len(outputs), body=body, num_scan_inputs=len(sequences))


def _as_vector(size: Value | int) -> Value | list[int]:
    return size if isinstance(size, Value) else [size]


class LayerExample(NamedTuple):
    """A small call of a layer, on which `edgekit doctor` tries its plugin. The first input has 768 elements."""

    shapes: Sequence[tuple[int, ...]]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    """A nonstandard layer with one output, which has the type of its first input.

    It has one body for every size, type and attribute value, because TensorRT tells functions apart by name alone.
    """

    name: str  # of the node, the ONNX function and the plugin
    inputs: tuple[str, ...]
    attributes: tuple[str, ...]
    body: Callable[..., Value]  # takes a Builder and each input in FP32, and returns the output
    float32: tuple[str, ...] = ()  # the inputs that stay FP32 in an FP16 graph; the others share one type
    namespace: str = DOMAIN  # the node's domain and the plugin's namespace
    any_size: bool = False  # whether it computes the same at each pixel when the network's input is resized
    example: LayerExample | None = field(default=None, compare=False)

    def function(self, opset: int) -> ir.Function:
        """Build the layer's ONNX function."""
        op, inputs = Builder(), [Value(name=name) for name in self.inputs]
        output = op.CastLike(self.body(op, *map(op.to_float, inputs)), inputs[0])
        graph = ir.Graph(inputs, [output], nodes=op.nodes, opset_imports={"": opset})
        declared = [
            ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in (*self.attributes, *self.plugin_attributes)
        ]
        return ir.Function(self.namespace, self.name, graph=graph, attributes=declared)

    @property
    def plugin_attributes(self) -> dict[str, str]:
        """The attributes by which TensorRT finds the plugin. Before 10.10 it ignores a node's domain."""
        return {"plugin_namespace": self.namespace, "plugin_version": "1"}


def add_functions(model: ir.Model, layers: Iterable[Layer]) -> None:
    """Give a model, in place and at its own opset, the functions of those of the layers that it calls."""
    called = {(node.domain, node.op_type) for node in model.graph}
    for layer in sorted(layers, key=lambda layer: layer.name):
        if (layer.namespace, layer.name) in called:
            function = layer.function(model.opset_imports[""])
            model.functions[function.identifier()] = function
            model.opset_imports.setdefault(layer.namespace, 1)
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
