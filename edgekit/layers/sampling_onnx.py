"""DySample and affine warping: their ONNX bodies and their graph patterns.

GridSample's mode is left at its default, bilinear, whose name changed in opset 20 to one that TensorRT misreads.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir
from onnx_ir import Value

from edgekit import graphs
from edgekit.graphs import given_inputs
from edgekit.layers.functions import Builder, Layer, LayerExample
from edgekit.layers.patterns import LayerFamily, Pattern, Proposal, TensorProbe


def _dysample(op: Builder, x: Value, offset: Value) -> Value:
    """Build the body of `sampling.dysample`, which describes the shapes."""
    scale, groups = op.integer("scale"), op.integer("groups")
    batch, channels, height, width = op.sizes(x, 4)
    rows, columns, planes = op.Mul(height, scale), op.Mul(width, scale), op.Mul(batch, groups)
    offset = op.reshape(offset, batch, 2, -1, height, width)

    def coordinate(axis: int, size: Value, shape: tuple[int, int]) -> Value:
        centres = op.Reshape(op.Add(op.to_float(op.count(size)), 0.5), shape)
        position = op.Add(op.Gather(offset, axis, axis=1), centres)
        cells = op.reshape(
            op.Sub(op.Mul(position, op.Div(2.0, op.to_float(size))), 1.0), -1, scale, scale, height, width
        )
        return op.reshape(op.Transpose(cells, perm=[0, 3, 1, 4, 2]), planes, rows, columns, 1)

    grid = op.Concat(coordinate(0, width, (1, -1)), coordinate(1, height, (-1, 1)), axis=3)
    sampled = op.GridSample(op.reshape(x, planes, -1, height, width), grid, padding_mode="border")
    return op.reshape(sampled, batch, channels, rows, columns)


def _affine_grid(op: Builder, theta: Value, height: Value, width: Value, align_corners: Value) -> Value:
    """Build ONNX's 2-D AffineGrid, which TensorRT lacks, from simpler operators."""

    def centres(size: Value) -> Value:
        last = op.Sub(op.to_float(size), 1.0)
        span = op.Max(op.to_float(op.Sub(size, align_corners)), 1.0)
        # A single aligned pixel lies at 0, as in PyTorch.
        return op.Div(op.Sub(op.Mul(op.to_float(op.count(size)), 2.0), last), span)

    # This uses Mul and Add, because a MatMul may run in TF32, which is off by a pixel on a large map.
    along_x, along_y, shift = (op.Unsqueeze(op.Gather(theta, index, axis=2), [1, 2]) for index in range(3))
    from_x = op.Mul(along_x, op.Reshape(centres(width), [1, 1, -1, 1]))
    from_y = op.Mul(along_y, op.Reshape(centres(height), [1, -1, 1, 1]))
    return op.Add(from_x, op.Add(from_y, shift))


def _affine_sample(op: Builder, x: Value, theta: Value) -> Value:
    _, _, height, width = op.sizes(x, 4)
    sampled = op.GridSample(
        x,
        _affine_grid(op, theta, height, width, op.integer("align_corners")),
        align_corners=op.reference("align_corners"),
        padding_mode=op.reference("padding_mode", ir.AttributeType.STRING),
    )
    return op.Reshape(sampled, op.Shape(x))


def _propose_dysample(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    planes, grid = given_inputs(node)
    if probe[planes].ndim != 4 or node.attributes.get_string("padding_mode") != "border":
        return
    count, per_group, height, width = probe[planes].shape
    groups, scale = count // probe.batch, probe[grid].shape[1] // height
    if count % probe.batch or probe[grid].shape[1:3] != (height * scale, width * scale):
        return
    shape, offset_shape = ((probe.batch, groups * channels, height, width) for channels in (per_group, 2 * scale**2))

    def build(x: Value, offset: Value, op: Builder) -> list[Value]:
        inputs = probe.reshape(op, x, shape), probe.reshape(op, offset, offset_shape)
        return [op.call(DYSAMPLE, inputs, scale=scale, groups=groups)]

    if x := probe.find_source(planes, probe[planes].reshape(shape)):
        for offset in reversed(probe.sources(grid, probe[grid].size)):
            yield Proposal((x, offset), partial(build, x, offset))


def _propose_affine_sample(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    """Propose the layer whether the grid comes from AffineGrid, or from the products that exporters write for it."""
    (x, grid), given = given_inputs(node), graphs.attributes_of(node)
    settings = {"align_corners": given.get("align_corners", 0), "padding_mode": given.get("padding_mode", "zeros")}
    shape = probe[x].shape

    def build(theta: Value, op: Builder) -> list[Value]:
        return [op.call(AFFINE_SAMPLE, [x, probe.reshape(op, theta, (shape[0], 2, 3))], **settings)]

    if len(shape) == 4 and shape == probe[node.outputs[0]].shape and settings["padding_mode"] != "reflection":
        for theta in probe.sources(grid, 6 * shape[0]):
            yield Proposal((x, theta), partial(build, theta))


def _propose_affine_grid(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    theta, shape = given_inputs(node)[0], probe[node.outputs[0]].shape
    numbers = *shape[1:3], node.attributes.get_int("align_corners", 0)
    if len(shape) == 4:
        yield Proposal([theta], lambda op: [_affine_grid(op, theta, *(op.constant([number]) for number in numbers))])


DYSAMPLE = Layer(
    "DySample",
    ("x", "offset"),
    ("scale", "groups"),
    _dysample,
    any_size=True,
    example=LayerExample([(1, 12, 8, 8), (1, 32, 8, 8)], {"scale": 2, "groups": 4}),
)
AFFINE_SAMPLE = Layer(
    "AffineSample",
    ("x", "theta"),
    ("align_corners", "padding_mode"),
    _affine_sample,
    float32=("theta",),
    example=LayerExample([(1, 3, 16, 16), (1, 2, 3)], {"align_corners": 0, "padding_mode": "zeros"}),
)
FAMILY = LayerFamily(
    "edgekit.layers.sampling",
    (DYSAMPLE, AFFINE_SAMPLE),
    (
        Pattern(DYSAMPLE.name, "GridSample", _propose_dysample),
        Pattern(AFFINE_SAMPLE.name, "GridSample", _propose_affine_sample),
        Pattern("AffineGrid as standard operators", "AffineGrid", _propose_affine_grid),
    ),
)
