"""Walking a graph by tensor name, nested graphs included."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those inside their branches and loops."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, with the outer tensors that its branches and loops use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in reads(inner) if name not in own]
    return list(dict.fromkeys(names))


def needed(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """Of nodes in running order, those that compute `outputs` when the `given` tensors are known."""
    wanted, kept = set(outputs).difference(given), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(name for name in reads(node) if name not in given)
    return kept[::-1]


def with_graph(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """A model of these nodes, with the weights and functions that they use."""
    used = {name for node in nodes for name in reads(node)} | {output.name for output in outputs}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = onnx.helper.make_graph([], model.graph.name or "detector", list(inputs), outputs)
    made = onnx.helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )
    # Added last, since `make_graph` and `make_model` would each copy the weights.
    for node in nodes:
        made.graph.node.add().CopyFrom(node)
    for tensor in weights:
        made.graph.initializer.add().CopyFrom(tensor)
    return made
