"""A graph's wiring, and running parts of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from edgekit.backends.executor import Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.legacy import at_least_opset, edit, finish
from edgekit.compiler.memory import open_session
from edgekit.compiler.network import Network
from edgekit.compiler.weights import without_weights
from edgekit.runtime.preprocess import blank_feed

_PER_CHANNEL_OPSET = 13

Arrays = dict[str, NDArray[Any]]


class Topology:
    """Read-only. Nodes are in running order and have unique names. Shapes are those of one run."""

    def __init__(self, network: Network) -> None:
        self.network = network
        model = tidied(network.proto)
        self.constants: Arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._outline = without_weights(model)  # a node would keep all of its model's memory alive
        del model
        graph = self._outline.graph
        self.nodes = list(graph.node)
        self.outputs = [output.name for output in graph.output]
        self.position = {node.name: index for index, node in enumerate(self.nodes)}
        self.producer = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)  # of a tensor's values, not only of its shape
        for node in self.nodes:
            for name in reads(node) if node.op_type != "Shape" else ():
                self.readers[name].append(node)
        self.batch = graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
        self.shapes = self._measure_shapes()

    def elements(self, tensor: str) -> float:
        """For one image."""
        return prod(self.shapes[tensor]) / self.batch

    def only_reader(self, tensor: str) -> NodeProto | None:
        return self.readers[tensor][0] if len(self.readers[tensor]) == 1 and tensor not in self.outputs else None

    def session(
        self,
        nodes: Sequence[NodeProto],
        outputs: Iterable[str],
        fed: Tensors | None = None,
        more: Tensors | None = None,
    ) -> Session:
        return open_session(self.assemble(nodes, outputs, fed, more).SerializeToString())

    def assemble(
        self,
        nodes: Sequence[NodeProto],
        outputs: Iterable[str],
        fed: Tensors | None = None,
        more: Tensors | None = None,
    ) -> onnx.ModelProto:
        """The nodes that the outputs need, as a model. It starts at tensors like those `fed`, or at the real inputs."""
        wanted = dict.fromkeys(outputs)
        needed, kept = dict(wanted), []
        for node in reversed(nodes):
            if any(name in needed for name in node.output):
                kept.append(node)
                needed.update(dict.fromkeys(reads(node)))
        constants = self.constants | dict(more or {})
        source = self._outline
        declared = {output.name: output for output in source.graph.output}
        graph = helper.make_graph(
            kept[::-1],
            source.graph.name or "network",
            source.graph.input if fed is None else [_like(name, fed[name]) for name in fed if name in needed],
            [declared.get(name) or onnx.ValueInfoProto(name=name) for name in wanted],
        )
        model = helper.make_model(graph, opset_imports=source.opset_import, functions=source.functions)
        model.ir_version = source.ir_version
        model.metadata_props.extend(source.metadata_props)
        for name, array in constants.items():  # one at a time, so that there is one copy of the weights
            if name in needed:
                model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
        return model

    def _measure_shapes(self) -> dict[str, tuple[int, ...]]:
        """By running, since shape inference gives up at computed shapes."""
        feed = blank_feed(self.network.spec.inputs, self.batch)
        tensors = [name for name, node in self.producer.items() if not node.op_type.startswith(("Sequence", "SplitTo"))]
        probes = [helper.make_node("Shape", [name], [f"{name}:shape"]) for name in tensors]
        # ONNX Runtime starts from the last probe. In this order it frees each tensor before it makes the next.
        nodes = [*self.nodes, *reversed(probes)]
        probed = self.assemble(nodes, [probe.output[0] for probe in probes]).SerializeToString()
        found = open_session(probed, optimize=False).run(feed)
        shapes = {name: tuple(found[f"{name}:shape"].tolist()) for name in tensors}
        return shapes | {name: array.shape for name, array in feed.items()}


def tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph whose tensors a Topology names."""
    return finish(edit(at_least_opset(model, _PER_CHANNEL_OPSET)))


def run_detached(session: Session, feed: Tensors) -> Arrays:
    """Outputs that are kept are copied, because each would keep all of its session's working memory alive."""
    return {name: output.copy() for name, output in session.run(feed).items()}


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, with those that its loop bodies and branches take from outside."""
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in reads(child)]
    return [name for name in dict.fromkeys([*node.input, *inner]) if name]


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    """Standard operators only: a function of the model's own may have any name."""
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def with_inputs(node: NodeProto, inputs: Mapping[int, str]) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    for index, name in inputs.items():
        copy.input.extend([""] * (index + 1 - len(copy.input)))
        copy.input[index] = name
    return copy


def _like(name: str, array: NDArray[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
