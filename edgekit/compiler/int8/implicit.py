"""INT8 as a DLA on TensorRT 10 takes it: a float graph, and a range for every tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from edgekit.compiler.int8 import gate
from edgekit.compiler.int8.agreement import compare, pooled
from edgekit.compiler.int8.frames import Frames, split
from edgekit.compiler.int8.histogram import UPPER_EDGES, Doubles, Histogram
from edgekit.compiler.int8.layers import Floats, WeightedLayer, find_layers
from edgekit.compiler.int8.topology import Arrays, Topology, is_op, tidied, with_inputs
from edgekit.compiler.network import Network, Samples
from edgekit.errors import VerificationError
from edgekit.progress import Progress

_ONE_RANGE_THROUGHOUT = ("MaxPool", "AveragePool", "Concat", "Resize", "Split", "Slice")
_ONE_RANGE_FOR_INPUTS = ("Add", "Sub", "Max", "Min")


@dataclass(frozen=True)
class Implicit:
    network: Network  # in float
    ranges: dict[str, float]  # the outputs have none, which leaves their layers in FP16
    simulated: Network  # with every such tensor and its readers' weights rounded
    drop: float


def implicit_int8(network: Network, samples: Samples, max_drop: float, conf: float, progress: Progress) -> Implicit:
    """Raises unless the simulation passes the gate that explicit Q/DQ must."""
    topology = Topology(network)
    frames = Frames(topology, samples, conf, progress)
    parts = split(frames)
    inner = [name for name in topology.shapes if name not in topology.outputs and len(topology.shapes[name]) > 1]
    session, rng = topology.session(topology.nodes, inner), np.random.default_rng(0)
    floats = [name for name in inner if session.outputs[name].dtype == np.float32]
    histograms = {name: Histogram(topology.shapes[name][1], 1) for name in floats}
    for feed in frames.feeds(parts.fitting, "Measuring ranges for the DLA"):
        tensors = session.run(feed)
        for name, histogram in histograms.items():
            histogram.add(tensors[name], rng)
        del tensors  # before the next run makes its own
    del session
    ranges: dict[str, float] = {}
    for names in _sharing(topology, floats):
        ranges |= dict.fromkeys(
            names, _least_squares(np.vstack([histograms[name].counts for name in names]).sum(axis=0))
        )

    simulated = _simulated(topology, ranges)
    views = frames.views(simulated.session, parts.held_out, "Checking INT8 for the DLA")
    simulated.unload()
    agreement = pooled(
        [compare(parts.reference[index], view) for index, view in zip(parts.held_out, views, strict=True)]
    )
    checks = [gate.check_drop(agreement.drop, max_drop), *gate.check_detections(agreement, conf, max_drop)]
    if failed := [str(check) for check in checks if not check.passed]:
        raise VerificationError("; ".join(failed))
    return Implicit(replace(network, model=tidied(network.proto)), ranges, simulated, agreement.drop)


def _sharing(topology: Topology, tensors: list[str]) -> list[list[str]]:
    """The sets of tensors that a DLA needs to have one range."""
    sets = {name: [name] for name in tensors}
    for node in topology.nodes:
        if is_op(node, *_ONE_RANGE_THROUGHOUT, *_ONE_RANGE_FOR_INPUTS):
            tied = [*node.input, *(node.output if is_op(node, *_ONE_RANGE_THROUGHOUT) else ())]
            joined = list(dict.fromkeys(member for name in tied for member in sets.get(name, ())))
            sets |= dict.fromkeys(joined, joined)
    return list({names[0]: names for names in sets.values()}.values())


def _least_squares(counts: Doubles) -> float:
    sizes = UPPER_EDGES.astype(np.float64)
    errors = np.minimum(sizes**2, (sizes[:, None] / 127) ** 2 / 12) + np.maximum(sizes - sizes[:, None], 0) ** 2
    return float(sizes[(errors @ counts).argmin()])


def _simulated(topology: Topology, ranges: Mapping[str, float]) -> Network:
    layers = {layer.name: layer for layer in find_layers(topology) if layer.input in ranges}
    constants: Arrays = {"dla/zero": np.array(0, np.int8)}
    nodes, pending = [], dict(ranges)
    for node in topology.nodes:
        for name in filter(pending.__contains__, node.input):
            constants[f"{name}/scale"] = np.array(pending.pop(name) / 127, np.float32)
            for op_type, source, result in (("Quantize", name, "steps"), ("Dequantize", f"{name}/steps", "rounded")):
                inputs = [source, f"{name}/scale", "dla/zero"]
                nodes.append(helper.make_node(f"{op_type}Linear", inputs, [f"{name}/{result}"]))
        rewired = {index: f"{name}/rounded" for index, name in enumerate(node.input) if name in ranges}
        if node.name in layers:
            rewired[1] = f"{node.name}/weights"
            constants[rewired[1]] = _rounded_weights(layers[node.name])
        nodes.append(with_inputs(node, rewired))
    return replace(topology.network, model=topology.assemble(nodes, topology.outputs, more=constants))


def _rounded_weights(layer: WeightedLayer) -> Floats:
    others = tuple(axis for axis in range(layer.weights.ndim) if axis != layer.axis)
    scales = np.maximum(np.abs(layer.weights).max(axis=others, keepdims=True), np.float32(1e-12)) / 127
    return np.rint(layer.weights / scales) * scales
