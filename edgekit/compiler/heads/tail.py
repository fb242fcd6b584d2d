"""A graph's tail: the weight-free nodes between its last learned layers and its outputs."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from edgekit.backends.executor import Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.importer.structure import needed, nested, reads, subgraphs, with_graph
from edgekit.compiler.legacy import with_outputs
from edgekit.compiler.memory import open_session

_QUANTIZING = {"QuantizeLinear", "DequantizeLinear"}
_KEEPING = _QUANTIZING | {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
MOVING = _KEEPING | {"Concat", "Gather", "Slice", "Split"}

_LEARNED = {"Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul"}
_PER_CHANNEL = _QUANTIZING | {"Add", "Mul", "BatchNormalization", "Relu", "Identity"}
_SELECTING = {"ArgMax", "NonMaxSuppression", "NonZero", "TopK"}
_SHAPE_ONLY = {"Shape", "Size"}


class Tail:
    """With the value of every tensor in it for one input, batch axis included."""

    def __init__(self, model: onnx.ModelProto, feed: Tensors) -> None:
        self.model = model
        self.batch = len(next(iter(feed.values())))
        self.outputs = [output.name for output in model.graph.output]
        nodes = list(model.graph.node)
        self._producers = {name: node for node in nested(nodes) for name in node.output}
        graphs = [model.graph, *(graph for node in nested(nodes) for graph in subgraphs(node))]
        self._weights = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.varying = _downstream(nodes, feed)  # the tensors whose values depend on the pixels
        body = needed(nodes, [name for node in nodes if self._is_learned(node) for name in node.output])
        in_body = {name for node in body for name in node.output}
        self.nodes = [node for node in nodes if not in_body.intersection(node.output)]
        watched = [name for node in self.nodes for name in (*reads(node), *node.output) if name in self._producers]
        ran = open_session(with_outputs(model, watched).SerializeToString(), optimize=False).run(feed)
        self.values = {name: value for name, value in {**feed, **ran}.items() if isinstance(value, np.ndarray)}
        self._leave_biases_to_the_body()

    @cached_property
    def roots(self) -> list[str]:
        """What the learned layers hand to the tail, in the graph's order."""
        return self.behind(self.outputs)

    @cached_property
    def operators(self) -> set[str]:
        """What the tail does to the roots."""
        working = [node for node in self.nodes if self.varying.intersection(node.output)]
        return {node.op_type for node in nested(working)}

    @cached_property
    def selected(self) -> set[str]:
        """The tensors that follow a choice among boxes or classes."""
        choosing = [node for node in self.nodes if any(inner.op_type in _SELECTING for inner in nested([node]))]
        return _downstream(self.nodes, self.varying.intersection(name for node in choosing for name in node.output))

    @property
    def nms_iou(self) -> float | None:
        for node in nested(self.nodes):
            if node.op_type == "NonMaxSuppression" and len(node.input) > 3:
                value = self.constant(node.input[3])
                return None if value is None else round(value.item(), 4)
        return None

    def behind(self, outputs: Sequence[str], cut: Collection[str] = ()) -> list[str]:
        """The roots, and the tensors of `cut`, whose values reach these outputs."""
        nodes = needed(self.nodes, outputs, cut)
        used = {name for node in nodes if node.op_type not in _SHAPE_ONLY for name in reads(node)}.union(outputs)
        used -= {name for node in nodes for name in node.output}.difference(cut)
        return [name for name in self._producers if name in used and name in self.varying and name in self.values]

    def made_by(self, name: str) -> str:
        """The last operator that did more than move this tensor's values."""
        while (node := self._producers.get(name)) and node.op_type in MOVING:
            name = node.input[0]
        return node.op_type if node else ""

    def constant(self, name: str) -> NDArray[Any] | None:
        """A stored tensor's values, in no particular shape, and in steps where they are quantized."""
        while (node := self._producers.get(name)) and node.op_type in _KEEPING:
            name = node.input[0]
        if node and node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t)
        return numpy_helper.to_array(self._weights[name]) if name in self._weights else None

    def session(self, cut: Collection[str], outputs: Sequence[str]) -> Session:
        """The part from `cut` to `outputs`. Its other inputs are among `values`."""
        nodes = needed(self.nodes, outputs, cut)
        # A node that makes a tensor of the cut may still be needed for its other outputs.
        nodes = [_without_outputs(node, cut) for node in nodes]
        made = {name for node in nodes for name in node.output}
        fed = {*outputs, *(name for node in nodes for name in reads(node))} - made - set(self._weights)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in self.values.items()
            if name in fed
        ]
        part = with_graph(self.model, nodes, inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
        return open_session(part.SerializeToString(), optimize=False)

    def _is_learned(self, node: onnx.NodeProto) -> bool:
        if not self.varying.intersection(node.output):
            return False
        if node.domain not in ("", "ai.onnx"):
            return True
        weights = [name for name in node.input[:2] if name not in self.varying]
        return node.op_type in _LEARNED and bool(weights) and not _only_decodes(self.constant(weights[0]))

    def _leave_biases_to_the_body(self) -> None:
        """A bias, scale or norm that follows a learned layer is part of that layer."""
        readers: dict[str, int] = dict.fromkeys(self.outputs, 1)
        for name in (name for node in self.nodes if node.op_type not in _SHAPE_ONLY for name in reads(node)):
            readers[name] = readers.get(name, 0) + 1
        kept, made = [], set()
        for node in self.nodes:
            source = [name for name in reads(node) if name in self.varying]
            if not (len(source) == 1 and source[0] not in made and readers.get(source[0]) == 1 and self._scales(node)):
                kept.append(node)
                made.update(node.output)
        self.nodes = kept

    def _scales(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in _PER_CHANNEL:
            return False
        operands = [self.constant(name) for name in reads(node) if name not in self.varying]
        return all(value is not None and value.squeeze().ndim <= 1 for value in operands)


def _downstream(nodes: Iterable[onnx.NodeProto], start: Iterable[str]) -> set[str]:
    reached = set(start)
    for node in nodes:
        if node.op_type not in _SHAPE_ONLY and reached.intersection(reads(node)):
            reached.update(node.output)
    return reached - {""}


def _only_decodes(weights: NDArray[Any] | None) -> bool:
    """True for the bin numbers of a distribution's mean, and for a matrix that turns centres into corners."""
    if weights is None:
        return False
    if weights.squeeze().ndim == 1:
        ramp = np.linspace(0, float(weights.max()), weights.size)
        return bool(weights.size > 4 and ramp[-1] > 0 and np.allclose(weights.ravel(), ramp, atol=0.01 * ramp[-1]))
    return weights.shape == (4, 4) and bool(np.isin(np.abs(weights), (0, 0.5, 1)).all())


def _without_outputs(node: onnx.NodeProto, names: Collection[str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.output[:] = [f"{name}.unused" if name in names else name for name in node.output]
    return copy
