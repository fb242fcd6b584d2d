"""A graph together with what one run put in its tensors, which tells shapes and layouts whatever the exporter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from edgekit.backends.onnx_runtime import Session
from edgekit.compiler import legacy
from edgekit.compiler.importer.structure import needed
from edgekit.layers.functions import LAYERS, attach

Array = NDArray[Any]

ANCHORS = frozenset({"GridSample", "AffineGrid", "DFT"})
SHAPE_READERS = frozenset({"Shape", "Size"})

# None of these has a threshold, so a chain of them that matches a layer on random inputs matches it on all.
_CHAIN_OPERATORS = ANCHORS | frozenset(
    """
    Add Cast Concat DepthToSpace Div Expand Flatten Gather Identity MatMul Mul Neg Pad ReduceSum Reshape Slice Split
    Squeeze Sub Tile Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_LONGEST_CHAIN = 16
_FREE_BATCHES = 2, 3


class Probe:
    """`runs` has one run for a fixed batch, or two of different sizes. Indexing reads the first."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._index(model.graph.node)
        ends = [
            name for node in self.nodes if node.op_type in ANCHORS or self.sums_samples(node) for name in node.output
        ]
        shapes = [node.output[0] for node in self.nodes if node.op_type in SHAPE_READERS]
        session = Session(
            legacy.with_outputs(model, [*self.ancestors(*ends), *shapes]).SerializeToString(), optimize=False
        )
        batches = [session.fixed_batch] if session.fixed_batch else _FREE_BATCHES
        random = np.random.default_rng(0)
        self.batch = batches[0]
        self.runs = [
            session.run({name: random.random((batch, *tensor.shape)) for name, tensor in session.inputs.items()})
            for batch in batches
        ]

    def _index(self, nodes: Iterable[onnx.NodeProto]) -> None:
        self.nodes = needed(list(nodes), [output.name for output in self.model.graph.output])
        self.producers = {name: node for node in self.nodes for name in node.output}

    def __getitem__(self, name: str) -> Array:
        return self.runs[0][name]

    def ancestors(self, *names: str) -> list[str]:
        """The tensors and what chains make them from, the nearest first."""
        found, front = dict.fromkeys(names), list(names)
        for _ in range(_LONGEST_CHAIN):
            chained = [node for name in front if (node := self.producers.get(name)) and is_chained(node)]
            front = [name for node in chained for name in node.input if name and name not in found]
            found |= dict.fromkeys(front := list(dict.fromkeys(front)))
        return list(found)

    def sources(self, name: str, size: int) -> list[str]:
        """The float ancestors with this many elements that are not constants, the nearest first."""
        known = [name for name in self.ancestors(name) if name in self.runs[0] and name not in self.constants]
        return [name for name in known if self[name].size == size and self[name].dtype == np.float32]

    def holder(self, name: str, content: Array) -> str | None:
        """An ancestor that holds these values in this order: one of their shape, if there is one."""
        same = [source for source in self.sources(name, content.size) if is_same(self[source], content)]
        return min(same, key=lambda source: self[source].shape != content.shape, default=None)

    def samplers(self, name: str) -> list[onnx.NodeProto]:
        """The GridSamples whose outputs are only moved and joined to make this tensor, in the order of joining."""
        node = self.producers.get(name)
        if node is None or node.op_type not in ("Concat", "Reshape", "Unsqueeze", "Flatten", "Identity"):
            return [node] if node is not None and node.op_type == "GridSample" else []
        parts = node.input if node.op_type == "Concat" else node.input[:1]
        return [sampler for part in parts for sampler in self.samplers(part)]

    def sums_samples(self, node: onnx.NodeProto) -> tuple[list[onnx.NodeProto], str] | None:
        """For a weighted sum of GridSamples' outputs: those nodes, and the weights."""
        product = self.producers.get(node.input[0]) if node.op_type == "ReduceSum" else None
        if product is not None and product.op_type == "Mul":
            for samples, weights in (product.input, product.input[::-1]):
                if samplers := self.samplers(samples):
                    return samplers, weights
        return None

    def evaluate(
        self, nodes: Sequence[onnx.NodeProto], feeds: Sequence[Mapping[str, Array]], outputs: Sequence[str]
    ) -> list[dict[str, Array]]:
        """Run some nodes alone, once for each feed."""
        nodes = needed(nodes, outputs)
        read = {name for node in nodes for name in node.input}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in feeds[0].items()
            if name in read
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(
            nodes, "chain", inputs, results, [self.constants[n] for n in read & set(self.constants)]
        )
        model = helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
        attach(model, LAYERS.values())
        session = Session(model.SerializeToString(), optimize=False)
        return [session.run(feed) for feed in feeds]

    def replace(self, name: str, nodes: Sequence[onnx.NodeProto]) -> None:
        """From now on the last of these nodes makes the tensor."""
        old = self.producers[name]
        old.output[list(old.output).index(name)] = f"{nodes[-1].output[0]}.replaced"
        nodes[-1].output[0] = name
        position = next(index for index, node in enumerate(self.nodes) if node is old)
        self._index([*self.nodes[:position], *nodes, *self.nodes[position:]])


def is_chained(node: onnx.NodeProto) -> bool:
    return node.op_type in _CHAIN_OPERATORS and not node.domain


def is_same(first: Array, second: Array) -> bool:
    """The same values in the same order, up to FP32 rounding, whatever the shapes."""
    if first.size != second.size or first.dtype.kind != "f":
        return False
    return bool(np.abs(first.ravel() - second.ravel()).max() <= 2e-4 * np.abs(second).max())


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
