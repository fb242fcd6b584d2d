"""What a layer family is, and the tools with which its patterns find its layers in other people's exports.

Exporters write one layer as many different chains of nodes. So a pattern looks only for the chain's characteristic
node, reads shapes and layouts from a run of the graph, and proposes replacements, which `fusion` then tests.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir import Value

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.compare.comparison import compare_arrays
from edgekit.layers.functions import Builder, Layer

# None of these has a threshold, so a chain of them that matches a layer on random inputs matches it on all inputs.
_CHAIN_OPERATORS = frozenset(
    """
    Add AffineGrid Cast Concat DepthToSpace DFT Div Expand Flatten Gather GridSample Identity MatMul Mul Neg Pad
    ReduceSum Reshape Slice Split Squeeze Sub Tile Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_LONGEST_CHAIN = 16
_FREE_BATCHES = 2, 3
_TOLERANCE = 2e-4  # as a share of the largest magnitude


class TensorProbe:
    """The tensors that lead to some nodes, and every Shape's result, recorded while the model ran on random inputs.

    `runs` has one run if the batch is fixed, and otherwise two of different batch sizes. Indexing reads the first.
    Tensors are kept by name, so a value that replaces another and takes its name also takes its recording.
    """

    def __init__(self, model: ir.Model, nodes: Iterable[ir.Node]) -> None:
        self.opset = graphs.opset_of(model)
        recorded = ancestors(*(value for node in nodes for value in node.outputs))
        probed = graphs.extract(model, [*model.graph.outputs, *recorded, *shape_values(model.graph)])
        session, random = Session(graphs.serialize(probed), optimize=False), np.random.default_rng(0)
        batches = [session.fixed_batch] if session.fixed_batch else _FREE_BATCHES
        self.batch = batches[0]
        self.runs = [
            session.run({name: random.random((batch, *tensor.shape)) for name, tensor in session.inputs.items()})
            for batch in batches
        ]

    def __getitem__(self, value: Value) -> NDArray[Any]:
        return self.runs[0][str(value.name)]

    def sources(self, value: Value, size: int) -> list[Value]:
        """List a value's computed FP32 ancestors that have this many elements, the nearest first."""
        known = [one for one in ancestors(value) if one.name in self.runs[0] and not one.is_initializer()]
        return [one for one in known if self[one].size == size and self[one].dtype == np.float32]

    def find_source(self, value: Value, content: NDArray[Any]) -> Value | None:
        """Return an ancestor that holds these numbers in this order, preferably in this shape too."""
        same = [source for source in self.sources(value, content.size) if is_same(self[source], content)]
        return min(same, key=lambda source: self[source].shape != content.shape, default=None)

    def reshape(self, op: Builder, value: Value, shape: Sequence[int]) -> Value:
        """Return a value in this shape, whose first axis follows the batch. A Reshape is added only if needed."""
        return value if self[value].shape == tuple(shape) else op.Reshape(value, [-1, *shape[1:]])


class Proposal(NamedTuple):
    """A possible replacement for a chain of nodes."""

    sources: Sequence[Value]  # where the chain starts
    build: Callable[[Builder], Sequence[Value]]  # returns the result in one or more layouts, the cheapest first


class Pattern(NamedTuple):
    """A way to find a layer, or to lower an operator that TensorRT lacks."""

    label: str
    op_type: str  # of the chain's characteristic node
    propose: Callable[[TensorProbe, ir.Node], Iterator[Proposal]]  # the first proposal that passes is taken
    condition: Callable[[ir.Node], object] = lambda _: True  # spares running a graph in which `op_type` is common

    def matches(self, node: ir.Node) -> bool:
        """Tell, without running the graph, whether to ask for proposals at a node."""
        return graphs.is_op(node, self.op_type) and bool(self.condition(node))


class LayerFamily(NamedTuple):
    """Related layers, with the patterns that find them."""

    torch_module: str  # has the PyTorch modules, and a context manager `replace_calls(module)` if `export` needs one
    layers: tuple[Layer, ...]
    patterns: tuple[Pattern, ...] = ()  # in the order in which they are tried


def ancestors(*values: Value) -> list[Value]:
    """List the values, and those that chains compute them from, the nearest first."""
    found, front = dict.fromkeys(values), list(values)
    for _ in range(_LONGEST_CHAIN):
        nodes = [node for value in front if (node := value.producer()) is not None and is_chain_node(node)]
        front = list(dict.fromkeys(one for node in nodes for one in graphs.inputs_of(node) if one not in found))
        found |= dict.fromkeys(front)
    return list(found)


def shape_values(graph: ir.Graph) -> list[Value]:
    """List the outputs of a graph's Shape and Size nodes."""
    return [node.outputs[0] for node in graph if node.op_type in graphs.SHAPE_ONLY]


def is_chain_node(node: ir.Node) -> bool:
    """Tell whether a node can be part of a chain that a layer replaces."""
    return node.op_type in _CHAIN_OPERATORS and not node.domain


def is_same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Tell whether two arrays of any shapes hold the same floats in the same order, up to FP32 rounding."""
    tolerance = _TOLERANCE * np.abs(second).max(initial=0)
    return first.dtype.kind == "f" and compare_arrays(second.ravel(), first.ravel(), atol=tolerance).passed
