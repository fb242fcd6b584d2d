"""The float graph that is quantized, and its layers with weights, each seen as a matrix that multiplies patches."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs
from edgekit.compiler.network import Network
from edgekit.runtime.preprocess import blank_feed

Floats = NDArray[np.float32]

_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu")
_FUSED_OPS = (*_ACTIVATIONS, "Tanh", "Softplus", "Elu", "Erf", "Add", "Sub", "Mul", "Div")


@dataclass(frozen=True, eq=False)
class WeightedLayer:
    """A Conv, ConvTranspose, MatMul or Gemm of an activation with constant weights."""

    node: ir.Node
    input: ir.Value
    result: ir.Value  # the output of its bias and activation, which run in the same kernel
    weights: Floats
    bias: Floats | None  # by output channel; None where the node has no input that could take a bias correction
    axis: int  # the axis of the weights that holds the output channels
    groups: int
    multiply_adds: float  # for one sample
    takes_gains: bool  # scaling a channel's weights and bias scales its result, as with ReLU and not with SiLU

    @property
    def name(self) -> str:
        """The node's name, which is unique in the graph."""
        return str(self.node.name)

    @property
    def is_convolution(self) -> bool:
        """Whether it is a Conv or a ConvTranspose."""
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def has_unfused_activation(self) -> bool:
        """Whether it is depthwise with an activation such as SiLU, which TensorRT is known not to fuse."""
        return self.groups > 1 and self.weights.shape[1] == 1 and not self.takes_gains

    @property
    def padding(self) -> tuple[int, ...] | None:
        """The `pads` attribute. It is empty if there is no padding, and None if the padding is automatic."""
        pads = tuple(self.node.attributes.get_ints("pads", ()))
        if self.node.attributes.get_string("auto_pad", "").startswith("SAME"):
            return None
        return pads if any(pads) else ()

    @property
    def input_axis(self) -> int:
        """The axis of the input that holds its channels."""
        return 1 if self.is_convolution else -1

    def matrix(self) -> Floats:
        """Return a view of the weights as (groups, outputs, inputs, taps)."""
        weights = self.weights
        if self.node.op_type == "ConvTranspose":
            return weights.reshape(self.groups, -1, weights.shape[1], prod(weights.shape[2:])).swapaxes(1, 2)
        rows = weights.swapaxes(0, self.axis)
        return rows.reshape(self.groups, -1, rows.shape[1], prod(rows.shape[2:]))

    def divided_by(self, gains: Floats) -> "WeightedLayer":
        """Return the layer that gives the same output when each input channel is multiplied by its gain."""
        layer = replace(self, weights=self.weights.copy())
        layer.matrix()[...] /= gains.reshape(self.groups, 1, -1, 1)
        return layer

    def sample_positions(
        self, input_shape: tuple[int, ...], output_shape: tuple[int, ...], count: int, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        """Draw up to `count` of the output positions at which the weights are applied."""
        positions = input_shape[0] * prod(output_shape[2:]) if self.is_convolution else prod(input_shape[:-1])
        return rng.choice(positions, min(count, positions), replace=False)

    def patches(self, tensor: Floats, output_shape: tuple[int, ...], positions: NDArray[np.int64]) -> Floats:
        """Gather the inputs of these output positions, as (input channels x taps, positions). Not for ConvTranspose."""
        if not self.is_convolution:
            return tensor.reshape(-1, tensor.shape[-1])[positions].T
        grid, kernel, attributes = (len(tensor), *output_shape[2:]), self.weights.shape[2:], self.node.attributes
        image, *cells = np.unravel_index(np.sort(positions), grid)
        strides, dilations = (attributes.get_ints(name, [1] * len(kernel)) for name in ("strides", "dilations"))
        pads, auto_pad = attributes.get_ints("pads", [0] * len(kernel)), attributes.get_string("auto_pad", "")
        offset, inside = np.zeros((prod(kernel), len(image)), np.int64), np.ones((prod(kernel), len(image)), bool)
        for axis, (taps, size) in enumerate(zip(np.indices(kernel), tensor.shape[2:], strict=True)):
            pad = pads[axis]
            if auto_pad.startswith("SAME"):
                span = (grid[axis + 1] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
                pad = (max(0, span - size) + (auto_pad == "SAME_LOWER")) // 2
            at = cells[axis] * strides[axis] + taps.reshape(-1, 1) * dilations[axis] - pad
            inside &= (at >= 0) & (at < size)
            offset = offset * size + at
        planes = tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
        found = planes.take((offset + image * prod(tensor.shape[2:])) * inside, axis=1)
        found *= inside
        return found.reshape(-1, len(image))


class FloatGraph:
    """The network to quantize, sorted and with unique names and measured shapes. Only its copies are edited."""

    def __init__(self, network: Network) -> None:
        model = graphs.finish(graphs.edit(network.model))
        self.network = replace(network, model=model)
        self.nodes = list(model.graph)
        self.outputs = list(model.graph.outputs)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.batch = network.fixed_batch or 1
        self.shapes = self._measure_shapes()  # in a run of `batch` samples
        self.layers = [layer for node in self.nodes if (layer := self._layer_of(node))]

    def elements(self, tensor: ir.Value) -> float:
        """Return a tensor's size for one sample."""
        return prod(self.shapes[tensor]) / self.batch

    def _measure_shapes(self) -> dict[ir.Value, tuple[int, ...]]:
        """Run the graph for its shapes, since shape inference gives up at computed ones."""
        probed = self.network.model.clone()
        graphs.add_probes(probed.graph, _computed_tensors(probed.graph), ["Shape"])
        feed, graph = blank_feed(self.network.spec.inputs, self.batch), self.network.model.graph
        found = replace(self.network, model=probed, optimize=False).run_feed(feed)
        shapes = {tensor: tuple(found[f"{tensor.name}:Shape"].tolist()) for tensor in _computed_tensors(graph)}
        inputs = {tensor.name: tensor for tensor in graph.inputs}
        return shapes | {inputs[name]: array.shape for name, array in feed.items()}

    def _layer_of(self, node: ir.Node) -> WeightedLayer | None:
        if not graphs.is_op(node, "Conv", "ConvTranspose", "MatMul", "Gemm") or node.attributes.get_int("transA"):
            return None
        source, weights, output = node.inputs[0], graphs.operand(node, 1), node.outputs[0]
        if source is None or source.is_initializer() or weights is None or weights.dtype != np.float32:
            return None
        if node.op_type == "MatMul" and weights.ndim != 2:
            return None
        axis = 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1
        if node.op_type == "ConvTranspose":
            multiply_adds = self.elements(source) * weights[0].size
        else:
            multiply_adds = self.elements(output) * weights.size / weights.shape[axis]
        result, bias = fused_result(output), _bias(node, weights.shape[axis])
        last = graphs.producer(result)
        homogeneous = last is node or (graphs.is_op(last, "Relu", "LeakyRelu", "PRelu") and last.inputs[0] is output)
        takes_gains = node.op_type == "Conv" and homogeneous and bias is not None
        groups = node.attributes.get_int("group", 1)
        return WeightedLayer(node, source, result, weights, bias, axis, groups, multiply_adds, takes_gains)


def fused_result(output: ir.Value) -> ir.Value:
    """Return the tensor that a node's kernel writes, once TensorRT has fused the activation into it."""
    return graphs.activation_output(output, _FUSED_OPS, fused=True)


def along(values: NDArray[Any], axis: int, rank: int) -> NDArray[Any]:
    """Reshape a vector so that it lies along one axis of a tensor of this rank, and broadcasts over the others."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _computed_tensors(graph: ir.Graph) -> list[ir.Value]:
    nodes = (node for node in graph if not node.op_type.startswith(("Sequence", "SplitTo")))
    return [tensor for node in nodes for tensor in node.outputs if tensor.name]


def _bias(node: ir.Node, outputs: int) -> Floats | None:
    factors = {node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    if node.op_type not in ("Conv", "Gemm") or factors != {1}:
        return None
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return np.zeros(outputs, np.float32)
    bias = graphs.operand(node, 2)
    return bias if bias is not None and bias.shape == (outputs,) else None
