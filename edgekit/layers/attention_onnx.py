"""The sampling core of multi-scale deformable attention: its ONNX body and its graph pattern."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from edgekit.graphs import given_inputs
from edgekit.layers.functions import Builder, Layer, LayerExample
from edgekit.layers.patterns import LayerFamily, Pattern, Proposal, TensorProbe

_ATTRIBUTES = ("heights", "widths", "starts")
_MOST_POINTS = 64  # the limit of the CUDA kernel


def point_maps(shapes: Sequence[tuple[int, int]], points: Sequence[int]) -> dict[str, list[int]]:
    """Return the layer's attributes: the height, width and first cell of the map that each sampling point reads."""
    starts = itertools.accumulate((height * width for height, width in shapes), initial=0)
    maps = [(*shape, start) for shape, start, count in zip(shapes, starts, points, strict=False) for _ in range(count)]
    return dict(zip(_ATTRIBUTES, map(list, zip(*maps, strict=True)), strict=True))


def _attention(op: Builder, value: Value, locations: Value, weights: Value) -> Value:
    """Build the body of `attention.deformable_attention`, which describes the shapes.

    It gathers each point's four neighbours, since a GridSample per level would need a body for each number of levels.
    """
    batch, cells, heads, channels = op.sizes(value, 4)
    queries = op.Shape(weights, start=1, end=2)
    heights, widths, starts = (op.Unsqueeze(op.integers(name), [1]) for name in _ATTRIBUTES)

    def neighbours(axis: int, sizes: Value, steps: list[float]) -> tuple[Value, Value]:
        """Return the four corners' indices and weights along one axis, [N,Q,heads,P,4]. One outside has weight 0."""
        size = op.to_float(sizes)
        position = op.Sub(op.Mul(op.part(locations, 4, axis, axis + 1), size), 0.5)
        corner = op.Add(op.Floor(position), steps)
        inside = op.Where(op.Greater(corner, 0.0), op.Min(corner, op.Sub(size, 1.0)), 0.0)  # a NaN also gives 0
        weight = op.Mul(op.Sub(1.0, op.Abs(op.Sub(position, corner))), op.to_float(op.Equal(corner, inside)))
        return op.Cast(inside, to=ir.DataType.INT64), weight

    column, across = neighbours(0, widths, [0.0, 1.0, 0.0, 1.0])
    row, down = neighbours(1, heights, [0.0, 0.0, 1.0, 1.0])
    image = op.Reshape(op.Mul(op.count(batch), cells), [-1, 1, 1, 1, 1])
    cell = op.Add(op.Add(op.Mul(row, widths), column), op.Add(starts, image))
    index = op.Add(op.Mul(cell, heads), op.Reshape(op.count(heads), [-1, 1, 1]))
    corners = op.Gather(op.reshape(value, -1, channels), op.Reshape(index, [0, 0, 0, -1]))
    shares = op.Reshape(op.Mul(op.Mul(across, down), op.Unsqueeze(weights, [4])), [0, 0, 0, -1, 1])
    return op.reshape(op.ReduceSum(op.Mul(corners, shares), [3]), batch, queries, heads, channels)


def _samplers(value: Value) -> list[ir.Node]:
    """List the GridSamples whose outputs are only reshaped and joined to make a value, in the order of joining."""
    node = value.producer()
    if node is None or node.op_type not in ("Concat", "Reshape", "Unsqueeze", "Flatten", "Identity"):
        return [node] if node is not None and node.op_type == "GridSample" else []
    parts = given_inputs(node) if node.op_type == "Concat" else given_inputs(node)[:1]
    return [sampler for part in parts for sampler in _samplers(part)]


def _weighted_samplers(node: ir.Node) -> tuple[list[ir.Node], Value] | None:
    """Return the GridSamples and the weights, if a ReduceSum is a weighted sum of GridSamples' outputs."""
    product = given_inputs(node)[0].producer()
    if product is not None and product.op_type == "Mul":
        for samples, weights in itertools.permutations(given_inputs(product)):
            if samplers := _samplers(samples):
                return samplers, weights
    return None


def _propose_attention(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    """Propose the layer for a GridSample per level, of [N * heads, C, H, W] at [N * heads, Q, P, 2], and their sum."""
    weighted_sum = _weighted_samplers(node)
    assert weighted_sum
    samplers, factor = weighted_sum
    if any(probe[sampler.outputs[0]].ndim != 4 for sampler in samplers):
        return
    maps, grids = ([probe[given_inputs(sampler)[index]] for sampler in samplers] for index in range(2))
    (planes, channels), queries, points = maps[0].shape[:2], grids[0].shape[1], [grid.shape[2] for grid in grids]
    alike = all((*m.shape[:2], g.shape[1]) == (planes, channels, queries) for m, g in zip(maps, grids, strict=True))
    weighted = probe[factor].size == planes * queries * sum(points)
    if not alike or not weighted or planes % probe.batch or sum(points) > _MOST_POINTS:
        return

    # Work out what the layer's inputs would be, and look for those among the graph's own tensors.
    by_head = probe.batch, planes // probe.batch
    value = np.concatenate([level.reshape(*by_head, channels, -1) for level in maps], axis=3).transpose(0, 3, 1, 2)
    locations = (np.concatenate(grids, axis=2).reshape(*by_head, queries, -1, 2).swapaxes(1, 2) + 1) / 2
    weights = probe[factor].reshape(*by_head, queries, -1).swapaxes(1, 2)
    wanted = value, locations, weights
    sources = list(filter(None, map(probe.find_source, [*given_inputs(samplers[0]), factor], wanted)))

    def build(op: Builder) -> list[Value]:
        inputs = [probe.reshape(op, source, array.shape) for source, array in zip(sources, wanted, strict=True)]
        attended = op.call(DEFORMABLE_ATTENTION, inputs, **point_maps([level.shape[2:] for level in maps], points))
        return [attended, op.Transpose(attended, perm=[0, 2, 3, 1])]

    if len(sources) == len(wanted):
        yield Proposal(sources, build)


DEFORMABLE_ATTENTION = Layer(
    "DeformableAttention",
    ("value", "locations", "weights"),
    _ATTRIBUTES,
    _attention,
    float32=("locations",),
    example=LayerExample([(1, 48, 2, 8), (1, 5, 2, 4, 2), (1, 5, 2, 4)], point_maps([(6, 8)], [4])),
)
FAMILY = LayerFamily(
    "edgekit.layers.attention",
    (DEFORMABLE_ATTENTION,),
    (Pattern(DEFORMABLE_ATTENTION.name, "ReduceSum", _propose_attention, _weighted_samplers),),
)
