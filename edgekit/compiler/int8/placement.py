"""Where Q/DQ pairs go, so that TensorRT keeps INT8 from one layer to the next."""

from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto

from edgekit.compiler.int8.layers import WeightedLayer, after_activation, output_layers
from edgekit.compiler.int8.topology import Topology, attribute, is_op

# These only move or pick values, so quantizing before them is the same as quantizing after.
_MOVES = ("Concat", "MaxPool", "Resize", "Split", "Slice", "Reshape", "Transpose", "Flatten", "Identity")


@dataclass(frozen=True, eq=False)
class Group:
    """Tensors that share one scale. They and the layers that read them are in INT8 together, or not at all."""

    tensors: tuple[str, ...]
    layers: tuple[WeightedLayer, ...]
    moves: tuple[NodeProto, ...]  # from some of the tensors to others
    skips: tuple[tuple[NodeProto, str], ...]  # each residual Add, with the tensor that is its skip input
    shared: frozenset[str]  # the tensors that something else reads too, in float
    folds: dict[str, WeightedLayer]  # by tensor, the layer whose weights can take that tensor's gains

    @property
    def name(self) -> str:
        return self.layers[0].name if self.layers else self.skips[0][0].name

    @property
    def readers(self) -> list[NodeProto]:
        """The nodes that take the quantized values. Any other reader takes the float ones."""
        return [*(layer.node for layer in self.layers), *self.moves, *(node for node, _ in self.skips)]

    @cached_property
    def entries(self) -> list[str]:
        """The tensors whose values are rounded. The rest are made of values that already were."""
        moved = {name for node in self.moves for name in node.output}
        return [name for name in self.tensors if name not in moved]


def place(topology: Topology, layers: list[WeightedLayer]) -> list[Group]:
    """The groups, in running order."""
    in_float = output_layers(topology, layers)
    # The weights of a grouped ConvTranspose have no axis that holds all its output channels.
    in_float |= {layer.name for layer in layers if layer.node.op_type == "ConvTranspose" and layer.groups > 1}
    inner = [layer for layer in layers if layer.name not in in_float]
    skips = _residual_skips(topology, inner)
    taken = {(layer.name, layer.input) for layer in inner} | {(node.name, skip) for node, skip in skips}
    sharing = {tensor: {tensor} for _, tensor in taken}

    def only_read_in_int8(tensor: str) -> bool:
        readers = topology.readers[tensor]
        return tensor in sharing and tensor not in topology.outputs and all((n.name, tensor) in taken for n in readers)

    moves = []
    for node in reversed(topology.nodes):
        sources = _moved_inputs(topology, node)
        if sources and all(map(only_read_in_int8, node.output)):
            moves.append(node)
            taken.update((node.name, source) for source in sources)
            joined = set().union(*(sharing.get(name, {name}) for name in (*sources, *node.output)))
            sharing.update(dict.fromkeys(joined, joined))

    def order(tensor: str) -> tuple[int, str]:
        return topology.position[topology.producer[tensor].name] if tensor in topology.producer else -1, tensor

    def group_of(tensors: set[str]) -> Group:
        shared = frozenset(name for name in tensors if not only_read_in_int8(name))
        return Group(
            tuple(sorted(tensors, key=order)),
            tuple(layer for layer in inner if layer.input in tensors),
            tuple(node for node in reversed(moves) if node.output[0] in tensors),
            tuple((node, skip) for node, skip in skips if skip in tensors),
            shared,
            {layer.result: layer for layer in layers if layer.takes_gains and layer.result in tensors - shared},
        )

    firsts = sorted({min(tensors, key=order) for tensors in sharing.values()}, key=order)
    return [group_of(sharing[first]) for first in firsts]


def _moved_inputs(topology: Topology, node: NodeProto) -> list[str]:
    if not is_op(node, *_MOVES) or attribute(node, "mode", b"nearest") != b"nearest":
        return []
    sources = list(node.input) if node.op_type == "Concat" else [node.input[0]]
    return [] if any(name in topology.constants for name in sources) else sources


def _residual_skips(topology: Topology, layers: list[WeightedLayer]) -> list[tuple[NodeProto, str]]:
    """The Adds that can join the convolution before them: its result stays in the kernel, and the other is read."""
    branches = {layer.result: layer for layer in layers if layer.convolution}
    skips = []
    for node in topology.nodes:
        if not is_op(node, "Add") or len({topology.shapes.get(name) for name in node.input}) != 1:
            continue
        joined = [name for name in node.input if name in branches and topology.only_reader(name) is node]
        if (
            joined
            and node.input[0] != node.input[1]
            and after_activation(topology, node.output[0]) not in topology.outputs
        ):
            branch = max(joined, key=lambda name: topology.position[branches[name].name])
            skips.append((node, next(name for name in node.input if name != branch)))
    return skips
