"""Writing Q/DQ pairs into a graph: signed, symmetric, per tensor for activations and per channel for weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from edgekit.compiler.int8.channels import along
from edgekit.compiler.int8.fitted import QuantParams, Weights
from edgekit.compiler.int8.layers import Floats, WeightedLayer
from edgekit.compiler.int8.topology import Arrays, Topology, with_inputs
from edgekit.compiler.network import Network


def network_with(topology: Topology, chosen: Sequence[QuantParams]) -> Network:
    nodes, constants = with_qdq(topology, topology.nodes, chosen)
    return replace(topology.network, model=topology.assemble(nodes, topology.outputs, more=constants))


def with_qdq(
    topology: Topology, nodes: Sequence[NodeProto], chosen: Sequence[QuantParams]
) -> tuple[list[NodeProto], Arrays]:
    """These nodes of the topology with the chosen groups in INT8, and the constants that this adds."""
    present = {node.name for node in nodes}
    weights = {name: one for fitted in chosen for name, one in fitted.weights.items()}
    writer = _Writer()
    for fitted in chosen:
        gains = dict(fitted.gains)
        for tensor, layer in fitted.group.folds.items():
            if tensor in gains and layer.name in present:
                factors = gains.pop(tensor).ravel()
                if layer.name in weights:
                    weights[layer.name] = weights[layer.name].times(factors)
                else:
                    writer.multiply_float(topology, layer, factors)
        writer.quantize_activations(fitted, gains)
    for layer in (layer for fitted in chosen for layer in fitted.group.layers):
        writer.quantize_weights(layer, weights[layer.name])
    return writer.rewrite(nodes), writer.constants


class _Writer:
    def __init__(self) -> None:
        self.constants: Arrays = {}
        self._inputs: dict[str, dict[int, str]] = defaultdict(dict)  # the new ones, by node
        self._makers: dict[str, list[NodeProto]] = {}  # by the dequantized tensor that they give
        self._unpadded: set[str] = set()

    def quantize_activations(self, fitted: QuantParams, gains: Mapping[str, Floats]) -> None:
        group = fitted.group
        parameters = self._parameters(group.tensors[0], np.array(fitted.scale, np.float32))
        for name in group.tensors:
            steps: Arrays = {"Mul": gains[name]} if name in gains else {}
            if fitted.padding:
                steps["Pad"] = np.pad(np.reshape(fitted.padding, (2, -1)), ((0, 0), (2, 0))).ravel()
                self._unpadded.update(layer.name for layer in group.layers)
            if fitted.shift and name in group.entries:
                steps["Add"] = np.array(fitted.shift * fitted.scale, np.float32)
            makers, source = [], name
            for op_type, operand in steps.items():
                self.constants[f"{name}/{op_type}/operand"] = operand
                makers.append(_node(op_type, [source, f"{name}/{op_type}/operand"], source := f"{name}/{op_type}"))
            makers.append(_node("QuantizeLinear", [source, *parameters], f"{name}/int8", axis=0))
            makers.append(_node("DequantizeLinear", [f"{name}/int8", *parameters], f"{name}/dq", axis=0))
            self._makers[f"{name}/dq"] = makers
        for node in group.readers:
            self._inputs[node.name] |= {at: f"{name}/dq" for at, name in enumerate(node.input) if name in group.tensors}

    def quantize_weights(self, layer: WeightedLayer, weights: Weights) -> None:
        name = f"{layer.name}/weights"
        self.constants[f"{name}/int8"] = weights.steps
        inputs = [f"{name}/int8", *self._parameters(name, weights.scales)]
        self._makers[f"{name}/dq"] = [_node("DequantizeLinear", inputs, f"{name}/dq", axis=layer.axis)]
        self._inputs[layer.name][1] = f"{name}/dq"
        if weights.bias is not None:
            self._set_constant(layer, 2, weights.bias)

    def multiply_float(self, topology: Topology, layer: WeightedLayer, factors: Floats) -> None:
        for index, name in enumerate(layer.node.input):
            if index and name:
                array = topology.constants[name]
                self._set_constant(layer, index, array * along(factors, 0, array.ndim))

    def rewrite(self, nodes: Sequence[NodeProto]) -> list[NodeProto]:
        result = []
        for node in nodes:
            inputs = self._inputs[node.name]
            result += [maker for name in inputs.values() for maker in self._makers.pop(name, ())]
            result.append(with_inputs(node, inputs) if inputs else node)
            if node.name in self._unpadded:
                result[-1].attribute.remove(next(entry for entry in node.attribute if entry.name == "pads"))
        return result

    def _parameters(self, name: str, scales: Floats) -> list[str]:
        self.constants |= {f"{name}/scale": scales, f"{name}/zero": np.zeros(scales.shape, np.int8)}
        return [f"{name}/scale", f"{name}/zero"]

    def _set_constant(self, layer: WeightedLayer, index: int, array: Floats) -> None:
        name = self._inputs[layer.name][index] = f"{layer.name}/input{index}"
        self.constants[name] = array


def _node(op_type: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], output, **attributes)
