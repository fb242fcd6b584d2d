"""The layers that have weights, each seen as a matrix that multiplies patches of its input."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from edgekit.compiler.int8.topology import Topology, attribute, is_op, reads

Floats = NDArray[np.float32]

_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Gelu")
_POINTWISE = (*_ACTIVATIONS, "Tanh", "Softplus", "Elu", "Erf", "Add", "Sub", "Mul", "Div")


@dataclass(frozen=True, eq=False)
class WeightedLayer:
    node: NodeProto
    weights: Floats
    bias: Floats | None  # by output channel; None where it has no input that could take a correction
    axis: int  # of the weights' output channels
    groups: int
    multiply_adds: float  # for one image
    result: str  # the output of its bias and activation, which run in the same kernel
    takes_gains: bool  # scaling a channel's weights and bias scales its result, as with ReLU and not with SiLU

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def convolution(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def activation_apart(self) -> bool:
        """TensorRT is known not to fuse SiLU and its kin into a depthwise convolution."""
        return self.groups > 1 and self.weights.shape[1] == 1 and not self.takes_gains

    @property
    def padding(self) -> tuple[int, ...] | None:
        """Empty if there is none, and None if it is automatic."""
        pads = tuple(attribute(self.node, "pads", ()))
        if attribute(self.node, "auto_pad", b"NOTSET").startswith(b"SAME"):
            return None
        return pads if any(pads) else ()

    @property
    def input_axis(self) -> int:
        """Of the input's channels."""
        return 1 if self.convolution else -1

    def matrix(self, weights: Floats) -> Floats:
        """A view of weights in this layer's layout as (groups, outputs, inputs, taps)."""
        if self.node.op_type == "ConvTranspose":
            return weights.reshape(self.groups, -1, weights.shape[1], prod(weights.shape[2:])).swapaxes(1, 2)
        rows = weights.swapaxes(0, self.axis)
        return rows.reshape(self.groups, -1, rows.shape[1], prod(rows.shape[2:]))

    def undoing(self, gains: Floats) -> "WeightedLayer":
        """The layer that gives the same output when each input channel is multiplied by its gain."""
        weights = self.weights.copy()
        self.matrix(weights)[...] /= gains.reshape(self.groups, 1, -1, 1)
        return replace(self, weights=weights)

    def draw_places(
        self, input_shape: tuple[int, ...], output_shape: tuple[int, ...], count: int, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        """Some of the places at which the weights are applied."""
        places = input_shape[0] * prod(output_shape[2:]) if self.convolution else prod(input_shape[:-1])
        return rng.choice(places, min(count, places), replace=False)

    def patches(self, tensor: Floats, output_shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Floats:
        """What some outputs are computed from, as (input channels x taps, count). Not for ConvTranspose."""
        chosen = self.draw_places(tensor.shape, output_shape, count, rng)
        if not self.convolution:
            return tensor.reshape(-1, tensor.shape[-1])[chosen].T
        grid, kernel = (len(tensor), *output_shape[2:]), self.weights.shape[2:]
        chosen.sort()
        image, *cells = np.unravel_index(chosen, grid)
        strides, dilations = (attribute(self.node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
        pads = attribute(self.node, "pads", [0] * len(kernel))
        same = attribute(self.node, "auto_pad", b"")
        offset, inside = np.zeros((prod(kernel), len(chosen)), np.int64), np.ones((prod(kernel), len(chosen)), bool)
        for axis, (taps, size) in enumerate(zip(np.indices(kernel), tensor.shape[2:], strict=True)):
            pad = pads[axis]
            if same.startswith(b"SAME"):
                overhang = max(
                    0, (grid[axis + 1] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - size
                )
                pad = (overhang + (same == b"SAME_LOWER")) // 2
            at = cells[axis] * strides[axis] + taps.reshape(-1, 1) * dilations[axis] - pad
            inside &= (at >= 0) & (at < size)
            offset = offset * size + at
        planes = tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
        found = planes.take((offset + image * prod(tensor.shape[2:])) * inside, axis=1)
        found *= inside
        return found.reshape(-1, len(chosen))


def find_layers(topology: Topology) -> list[WeightedLayer]:
    """Every Conv, ConvTranspose, MatMul and Gemm of an activation with constant weights."""
    layers = []
    for node in topology.nodes:
        if not is_op(node, "Conv", "ConvTranspose", "MatMul", "Gemm") or node.input[0] in topology.constants:
            continue
        weights = topology.constants.get(node.input[1])
        if weights is None or weights.dtype != np.float32 or attribute(node, "transA", 0):
            continue
        if node.op_type == "MatMul" and weights.ndim != 2:
            continue
        axis = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
        if node.op_type == "ConvTranspose":
            multiply_adds = topology.elements(node.input[0]) * weights[0].size
        else:
            multiply_adds = topology.elements(node.output[0]) * weights.size / weights.shape[axis]
        result = after_activation(topology, node.output[0])
        last = topology.producer[result]
        linear = last is node or (is_op(last, "Relu", "LeakyRelu", "PRelu") and last.input[0] == node.output[0])
        bias = _bias(topology, node, weights.shape[axis])
        takes_gains = node.op_type == "Conv" and linear and bias is not None
        layers.append(
            WeightedLayer(node, weights, bias, axis, attribute(node, "group", 1), multiply_adds, result, takes_gains)
        )
    return layers


def output_layers(topology: Topology, layers: list[WeightedLayer]) -> set[str]:
    """The names of the layers that reach an output through no other layer. All that follows them is decoding."""
    names, found = {layer.name for layer in layers}, set()
    reaching = set(topology.outputs)
    for node in reversed(topology.nodes):
        if reaching.intersection(node.output) and node.op_type != "Shape":
            if node.name in names:
                found.add(node.name)
            else:
                reaching.update(reads(node))
    return found


def after_activation(topology: Topology, tensor: str) -> str:
    """The end of the run of pointwise nodes that depend on this tensor alone and are read by nothing else."""
    inside, pending, end = {tensor}, list(topology.readers[tensor]), tensor
    while pending and end not in topology.outputs:
        node = min(pending, key=lambda reader: topology.position[reader.name])
        if not is_op(node, *_POINTWISE) or not all(
            name in inside or name in topology.constants for name in reads(node)
        ):
            break
        pending = [reader for reader in pending if reader is not node]
        if not pending:
            end = node.output[0]
        inside.add(node.output[0])
        pending += topology.readers[node.output[0]]
    return end


def _bias(topology: Topology, node: NodeProto, outputs: int) -> Floats | None:
    if node.op_type not in ("Conv", "Gemm") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    if len(node.input) < 3 or not node.input[2]:
        return np.zeros(outputs, np.float32)
    bias = topology.constants.get(node.input[2])
    return bias if bias is not None and bias.shape == (outputs,) else None
