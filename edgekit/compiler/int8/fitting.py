"""From frames to each group's scale and weights, in passes that keep nothing of a frame."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from edgekit.compiler.int8.channels import along
from edgekit.compiler.int8.fitted import QuantParams
from edgekit.compiler.int8.frames import Frames
from edgekit.compiler.int8.histogram import Histogram
from edgekit.compiler.int8.layers import WeightedLayer
from edgekit.compiler.int8.placement import Group
from edgekit.compiler.int8.ranges import Range, forms
from edgekit.compiler.int8.rounding import GptqSolver
from edgekit.compiler.int8.topology import Arrays
from edgekit.compiler.memory import trim_heap
from edgekit.progress import tracked

_PATCHES = 12288  # for each layer, from all frames together
_MAX_PATCHES_PER_FRAME = 384
# The layers' sums may take this much memory at once, and this multiple of the weights' besides.
_SUMS_BYTES, _SUMS_PER_WEIGHT = 160 << 20, 2


def fit_groups(frames: Frames, indices: Sequence[int], groups: Sequence[Group]) -> list[QuantParams]:
    """Each group in one or two forms, for the search to choose from."""
    histograms = measure_ranges(frames, indices, groups)
    ranges = [(group, form) for group in groups for form in forms(frames.topology, group, histograms)]
    del histograms
    trim_heap()
    return fit(frames, indices, ranges)


def measure_ranges(frames: Frames, indices: Sequence[int], groups: Sequence[Group]) -> dict[str, Histogram]:
    """Of every tensor that a layer or a residual Add reads."""
    axes = {skip: 1 for group in groups for _, skip in group.skips}
    axes |= {layer.input: layer.input_axis for group in groups for layer in group.layers}
    histograms = {name: Histogram(frames.topology.shapes[name][axis], axis) for name, axis in axes.items()}
    rng = np.random.default_rng(0)
    for tensors in _activations(frames, indices, list(axes), "Measuring ranges"):
        for name, histogram in histograms.items():
            histogram.add(tensors[name], rng)
    return histograms


def fit(frames: Frames, indices: Sequence[int], ranges: Sequence[tuple[Group, Range]]) -> list[QuantParams]:
    """The frames are run once for as many ranges as have room for their sums."""
    topology = frames.topology
    layers = list(dict.fromkeys(layer for group, _ in ranges for layer in group.layers))
    room = _SUMS_BYTES + _SUMS_PER_WEIGHT * sum(array.nbytes for array in topology.constants.values())
    fitted: list[QuantParams] = []
    for part in _parts(ranges, room):
        moments = _measure_moments(frames, indices, layers, part)
        trim_heap()
        for group, chosen in tracked(part, "Rounding weights", frames.progress):
            weights = {layer.name: moments.pop(0).solve() for layer in group.layers}
            gains = {
                name: along(chosen.gains[name], group.layers[0].input_axis, len(topology.shapes[name]))
                for name in group.entries
                if name in chosen.gains
            }
            fitted.append(QuantParams(group, chosen.scale, weights, gains, chosen.shift))
        trim_heap()
    return fitted


def _parts(ranges: Sequence[tuple[Group, Range]], room: int) -> list[list[tuple[Group, Range]]]:
    """Runs of ranges whose sums take no more than `room` bytes, or single ranges."""
    parts: list[list[tuple[Group, Range]]] = []
    free = 0
    for group, chosen in ranges:
        needed = sum(GptqSolver.bytes_for(layer, chosen) for layer in group.layers)
        if needed > free or not parts:
            parts.append([])
            free = room
        parts[-1].append((group, chosen))
        free -= needed
    return parts


def _measure_moments(
    frames: Frames, indices: Sequence[int], layers: Sequence[WeightedLayer], ranges: Sequence[tuple[Group, Range]]
) -> list[GptqSolver]:
    """For each layer of each range. All `layers` are run and sampled, so that no sum depends on the other ranges."""
    shapes, rng = frames.topology.shapes, np.random.default_rng(0)
    activations = _activations(frames, indices, [layer.input for layer in layers], "Measuring layers")
    moments = [GptqSolver(layer, chosen) for group, chosen in ranges for layer in group.layers]
    by_layer = defaultdict(list)
    for sums in moments:
        by_layer[sums.source].append(sums)
    count = min(_MAX_PATCHES_PER_FRAME, -(-_PATCHES // len(indices))) * frames.topology.batch
    for tensors in activations:
        for layer in (layer for layer in layers if layer.node.op_type != "ConvTranspose"):
            output_shape = shapes[layer.node.output[0]]
            if layer not in by_layer:
                layer.draw_places(tensors[layer.input].shape, output_shape, count, rng)
                continue
            patches = layer.patches(tensors[layer.input], output_shape, count, rng)
            for sums in by_layer[layer]:
                sums.add(patches)
    return moments


def _activations(frames: Frames, indices: Sequence[int], names: list[str], stage: str) -> Iterator[Arrays]:
    """The graph is loaded at once, because loading takes much memory for a moment."""
    session = frames.topology.session(frames.topology.nodes, names)

    def each() -> Iterator[Arrays]:
        for feed in frames.feeds(indices, stage):
            yield (tensors := session.run(feed))
            tensors.clear()  # or two frames' would be in memory at once

    return each()
