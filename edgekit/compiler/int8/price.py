"""A rough cost of running a mix of INT8 and FP16, by which the search compares mixes. It predicts no latency."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from edgekit.compiler.int8.fitted import QuantParams
from edgekit.compiler.int8.layers import WeightedLayer, after_activation
from edgekit.compiler.int8.placement import Group
from edgekit.compiler.int8.topology import Topology

# Everything is counted in bytes moved. An Orin does about this many FP16 multiply-adds, or twice as many in INT8, in
# the time that it moves a byte, and could move this many bytes in the time that a kernel takes to start.
_MULTIPLY_ADDS_PER_BYTE = 50
_LAUNCH = 200_000


class Boundary(NamedTuple):
    """A change of precision that is not part of an INT8 layer's kernel."""

    tensor: str
    cause: str
    elements: float


class CostModel:
    def __init__(self, topology: Topology, layers: Sequence[WeightedLayer], groups: Sequence[Group]) -> None:
        self._topology = topology
        self._elements = {tensor: topology.elements(tensor) for tensor in topology.shapes}
        self._written = {layer: layer.result for layer in layers}  # the tensor that a layer's kernel writes
        by_result = {layer.result: layer for layer in layers}
        for add, skip in (pair for group in groups for pair in group.skips):
            branch = next(name for name in add.input if name != skip)
            self._written[by_result[branch]] = after_activation(topology, add.output[0])
        self._writer = {tensor: layer for layer, tensor in self._written.items()}
        self._in_half = sum(self._of_layer(layer, int8=False) for layer in layers)
        self._neighbours: dict[Group, set[Group]] = {group: set() for group in groups}
        reading = {tensor: group for group in groups for tensor in group.entries}
        for group in groups:
            for following in filter(None, (reading.get(self._written[layer]) for layer in group.layers)):
                self._neighbours[group].add(following)
                self._neighbours[following].add(group)

    def boundaries(self, chosen: Collection[QuantParams]) -> list[Boundary]:
        in_int8 = {layer for fitted in chosen for layer in fitted.group.layers}
        entering = {tensor: fitted for fitted in chosen for tensor in fitted.group.entries}
        found = {}
        for tensor, fitted in entering.items():
            writer = self._writer.get(tensor)
            if writer is None or writer not in in_int8:
                producer = writer.node if writer else self._topology.producer.get(tensor)
                found[tensor] = f"to INT8 after a float {producer.op_type}" if producer else "to INT8 from the input"
            elif tensor in fitted.group.shared:
                found[tensor] = "read both in INT8 and in float"
            elif writer.activation_apart:
                found[tensor] = "the activation of a depthwise Conv"
            elif fitted.shift or (tensor in fitted.gains and tensor not in fitted.group.folds):
                found[tensor] = "scaled or shifted after the activation"
            if fitted.padding:
                found[tensor] += ", padded first"
        for layer in (layer for fitted in chosen for layer in fitted.group.layers):
            if (tensor := self._written[layer]) not in entering:
                found[tensor] = f"to float after an INT8 {layer.node.op_type}"
        return [Boundary(tensor, cause, self._elements[tensor]) for tensor, cause in found.items()]

    def total(self, chosen: Collection[QuantParams]) -> float:
        price = self._in_half + sum(_LAUNCH + 3 * boundary.elements for boundary in self.boundaries(chosen))
        for fitted in chosen:
            price += sum(
                self._of_layer(one, int8=True) - self._of_layer(one, int8=False) for one in fitted.group.layers
            )
            price += _LAUNCH + 4 * self._elements[fitted.group.tensors[0]] if fitted.padding else 0
        return price

    def change(self, chosen: Mapping[Group, QuantParams], group: Group, form: QuantParams | None) -> float:
        """Of the total, if a chosen group takes another form, or none. Only its neighbours have a part in that."""
        near = [chosen[other] for other in self._neighbours[group] - {group} if other in chosen]
        return round(self.total([*near, form] if form else near) - self.total([*near, chosen[group]]))

    def _of_layer(self, layer: WeightedLayer, int8: bool) -> float:
        moved = self._elements[layer.input] + self._elements[layer.result] + layer.weights.size
        work = layer.multiply_adds / _MULTIPLY_ADDS_PER_BYTE + 2 * moved
        if int8:
            return round(_LAUNCH + work / 2)
        return round(_LAUNCH + work + (_LAUNCH + 4 * self._elements[layer.result] if layer.activation_apart else 0))
