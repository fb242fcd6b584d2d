"""The decode subgraph: the weight-free nodes between a network's last learned layers and its outputs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs
from edgekit.backends.executor import Tensors
from edgekit.compiler.network import Network

_QUANTIZING = {"QuantizeLinear", "DequantizeLinear"}
_VALUE_PRESERVING = _QUANTIZING | {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
DATA_MOVEMENT = _VALUE_PRESERVING | {"Concat", "Gather", "Slice", "Split"}

_LEARNED = {"Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul"}
_PER_CHANNEL = _QUANTIZING | {"Add", "Mul", "BatchNormalization", "Relu", "Identity"}
_SELECTING = {"ArgMax", "NonMaxSuppression", "NonZero", "TopK"}
_SHAPE_ONLY = {"Shape", "Size"}


class DecodeTrace:
    """A network's decode subgraph, with the value that each of its tensors had in one run, batch axis included.

    Tensors go by name, as they do in a `Head`.
    """

    def __init__(self, network: Network, feed: Tensors) -> None:
        graph = network.model.graph
        self.network = network
        self.batch = len(next(iter(feed.values())))
        self.outputs = _names(graph.outputs)
        self.varying = _downstream(graph, feed)  # the tensors whose values depend on the pixels
        self._named = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        body = _upstream([node.outputs[0] for node in graph if self._is_learned(node)], set(graph))
        self.nodes = [node for node in graph if node not in body]
        inner = [value for node in self.nodes for value in (*graphs.inputs_of(node), *node.outputs) if value.producer()]
        ran = network.extract([*self.outputs, *_names(inner)]).run_feed(feed)
        self.values = {name: value for name, value in {**feed, **ran}.items() if isinstance(value, np.ndarray)}
        self.nodes = self._without_biases()

    @cached_property
    def layer_outputs(self) -> list[str]:
        """The tensors that the learned layers hand to the decode subgraph, in the graph's order."""
        return self.sources_of(self.outputs)

    @cached_property
    def operators(self) -> set[str]:
        """The operators that are applied to the layers' outputs."""
        working = [node for node in self.nodes if self.varying.intersection(_names(node.outputs))]
        return {node.op_type for node in _with_nested(working)}

    @cached_property
    def selected(self) -> set[str]:
        """The tensors that follow a choice among boxes or classes, such as a top-k or an NMS."""
        choosing = [node for node in self.nodes if any(inner.op_type in _SELECTING for inner in _with_nested([node]))]
        chosen = _names(value for node in choosing for value in node.outputs)
        return _downstream(self.nodes, self.varying.intersection(chosen))

    @property
    def nms_iou(self) -> float | None:
        """The IoU threshold of the graph's own NMS, if it has a constant one."""
        for node in _with_nested(self.nodes):
            if node.op_type == "NonMaxSuppression" and len(node.inputs) > 3:
                value = _stored_array(node.inputs[3])
                return None if value is None else round(value.item(), 4)
        return None

    def sources_of(self, outputs: Sequence[str], cut: Collection[str] = ()) -> list[str]:
        """List the layers' outputs, and the tensors of `cut`, whose values reach these outputs."""
        nodes = self._nodes_between(cut, outputs)
        read = [value for node in nodes if node.op_type not in _SHAPE_ONLY for value in graphs.inputs_of(node)]
        made = {*_names(value for node in nodes for value in node.outputs)}.difference(cut)
        sources = ({*_names(read), *outputs} - made).intersection(self.varying, self.values)
        return [name for name, value in self._named.items() if name in sources and value.producer()]

    def made_by(self, name: str) -> str:
        """Return the last operator that did more than move this tensor's values."""
        node = _skip_back(self._named[name], DATA_MOVEMENT).producer()
        return node.op_type if node else ""

    def extract(self, cut: Collection[str], outputs: Sequence[str]) -> Network:
        """Return the part of the decode subgraph from `cut` to `outputs`. Its other inputs are among `values`."""
        nodes = self._nodes_between(cut, outputs)
        read = [value for node in self.nodes if node in nodes for value in graphs.inputs_of(node)]
        read += [self._named[name] for name in outputs]
        fed = [one for one in read if not one.is_initializer() and (one.name in cut or one.producer() not in nodes)]
        part = self.network.extract(outputs, dict.fromkeys(fed))
        inputs = {value.name: value for value in part.model.graph.inputs}
        for name in self.values.keys() & inputs.keys():
            array = self.values[name]
            inputs[name].type, inputs[name].shape = (
                ir.TensorType(ir.DataType.from_numpy(array.dtype)),
                ir.Shape(array.shape),
            )
        # A Split that makes a tensor of the cut may still be needed for its other outputs.
        for value in (value for node in part.model.graph for value in node.outputs if value.name in inputs):
            value.replace_all_uses_with(inputs[value.name], replace_graph_outputs=True)
            value.name = f"{value.name}.unused"
        return part

    def _nodes_between(self, cut: Collection[str], outputs: Sequence[str]) -> set[ir.Node]:
        return _upstream([self._named[name] for name in outputs], set(self.nodes), cut)

    def _is_learned(self, node: ir.Node) -> bool:
        if not self.varying.intersection(_names(node.outputs)):
            return False
        if node.domain:
            return True
        weights = [value for value in node.inputs[:2] if value is not None and value.name not in self.varying]
        return node.op_type in _LEARNED and bool(weights) and not _only_decodes(_stored_array(weights[0]))

    def _without_biases(self) -> list[ir.Node]:
        """List the nodes but for each bias, scale or norm that follows a learned layer, and so is part of it."""
        read = (value for node in self.nodes if node.op_type not in _SHAPE_ONLY for value in graphs.inputs_of(node))
        readers = Counter([*self.outputs, *_names(read)])
        kept: dict[ir.Node, None] = {}
        for node in self.nodes:
            data = [value for value in graphs.inputs_of(node) if value.name in self.varying]
            follows_layer = len(data) == 1 and data[0].producer() not in kept and readers[str(data[0].name)] == 1
            if not (follows_layer and self._is_per_channel(node)):
                kept[node] = None
        return list(kept)

    def _is_per_channel(self, node: ir.Node) -> bool:
        operands = (_stored_array(value) for value in graphs.inputs_of(node) if value.name not in self.varying)
        return node.op_type in _PER_CHANNEL and all(one is not None and one.squeeze().ndim <= 1 for one in operands)


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [value.name for value in values if value.name]


def _with_nested(nodes: Iterable[ir.Node]) -> Iterable[ir.Node]:
    return ir.traversal.RecursiveGraphIterator(ir.GraphView((), (), nodes=nodes))


def _upstream(values: list[ir.Value], among: set[ir.Node], cut: Collection[str] = ()) -> set[ir.Node]:
    """Return those of the nodes that are needed to compute `values` when the tensors of `cut` are known."""
    found: set[ir.Node] = set()
    while values:
        value = values.pop()
        if (node := value.producer()) and node in among and node not in found and value.name not in cut:
            found.add(node)
            values += graphs.inputs_of(node)
    return found


def _downstream(nodes: Iterable[ir.Node], start: Iterable[str]) -> set[str]:
    """Return the tensors whose values, and not just their shapes, depend on `start`."""
    reached = set(start)
    for node in nodes:
        if node.op_type not in _SHAPE_ONLY and reached.intersection(_names(graphs.inputs_of(node))):
            reached.update(_names(node.outputs))
    return reached


def _skip_back(value: ir.Value, op_types: Collection[str]) -> ir.Value:
    while (node := value.producer()) and node.op_type in op_types and (source := node.inputs[0]):
        value = source
    return value


def _stored_array(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a stored tensor's values in no particular shape, and as integers where they are quantized."""
    return graphs.constant(value and _skip_back(value, _VALUE_PRESERVING))


def _only_decodes(weights: NDArray[Any] | None) -> bool:
    """Tell whether weights are DFL's bin numbers, or a matrix that turns centres and sizes into corners."""
    if weights is None:
        return False
    if weights.squeeze().ndim == 1:
        ramp = np.linspace(0, float(weights.max()), weights.size)
        return bool(weights.size > 4 and ramp[-1] > 0 and np.allclose(weights.ravel(), ramp, atol=0.01 * ramp[-1]))
    return weights.shape == (4, 4) and bool(np.isin(np.abs(weights), (0, 0.5, 1)).all())
