"""The real 2-D Fourier transform and its inverse: their ONNX bodies and their graph patterns.

The bodies are matrix products whose matrices fold to constants. TensorRT lacks ONNX's DFT, so a pair of those that is a
real 2-D transform becomes a layer, and any other becomes a MatMul.

A spectrum is [N, 2C, H, W/2+1]: all real planes, then all imaginary ones. Each result is divided by (H * W)^power.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from edgekit import graphs
from edgekit.graphs import given_inputs
from edgekit.layers.functions import Builder, Layer, LayerExample
from edgekit.layers.patterns import LayerFamily, Pattern, Proposal, TensorProbe, ancestors

FORWARD_POWER = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
_LONGEST_MATRIX = 2048  # a complex transform of this length is 64 MB of weights


def _waves(op: Builder, rows: Value, columns: Value, period: Value) -> tuple[Value, Value]:
    """Return the cosine and sine of 2 pi row column / period, both divided by period^power."""
    product = op.Mul(op.Unsqueeze(op.count(rows), [1]), op.count(columns))
    phase = op.Sub(product, op.Mul(op.Div(product, period), period))  # in integers, so long axes lose no precision
    angle = op.Mul(op.to_float(phase), op.Div(2 * math.pi, op.to_float(period)))
    divisor = op.Pow(op.to_float(period), op.number("power"))
    return op.Div(op.Cos(angle), divisor), op.Div(op.Sin(angle), divisor)


def _forward(op: Builder, x: Value) -> Value:
    batch, channels, height, width = op.sizes(x, 4)
    # W/2+1, in a way that ONNX's shape inference can follow.
    bins = op.Shape(op.Slice(op.Pad(x, [0, 0, 0, 0, 0, 0, 0, 1]), [0], [2**31 - 1], [3], [2]), start=3)
    even, odd = (op.MatMul(x, wave) for wave in _waves(op, width, bins, width))
    cosine, sine = _waves(op, height, height, height)
    real = op.Sub(op.MatMul(cosine, even), op.MatMul(sine, odd))
    imaginary = op.Neg(op.Add(op.MatMul(sine, even), op.MatMul(cosine, odd)))
    return op.reshape(op.Concat(real, imaginary, axis=1), batch, op.Add(channels, channels), height, bins)


def _inverse(op: Builder, spectrum: Value) -> Value:
    batch, planes, height, bins = op.sizes(spectrum, 4)
    channels = op.Shape(op.Slice(spectrum, [0], [2**31 - 1], [1], [2]), start=1, end=2)
    width = op.Add(op.Sub(op.Add(bins, bins), [2]), op.integer("odd_width"))
    real, imaginary = op.part(spectrum, 1, 0, channels), op.part(spectrum, 1, channels, planes)
    cosine, sine = _waves(op, height, height, height)
    rows_real = op.Sub(op.MatMul(cosine, real), op.MatMul(sine, imaginary))
    rows_imaginary = op.Add(op.MatMul(sine, real), op.MatMul(cosine, imaginary))
    # Every bin but the first, and the last of an even width, also stands for its mirror image.
    frequency = op.Unsqueeze(op.count(bins), [1])
    copies = op.Where(op.And(op.Greater(frequency, 0), op.Less(op.Add(frequency, frequency), width)), 2.0, 1.0)
    cosine, sine = (op.Mul(wave, copies) for wave in _waves(op, bins, width, width))
    x = op.Sub(op.MatMul(rows_real, cosine), op.MatMul(rows_imaginary, sine))
    return op.reshape(x, batch, channels, height, width)


def _first_of_pair(probe: TensorProbe, node: ir.Node) -> Value | None:
    """Return the input of the DFT that comes before this one, if this one transforms maps [N, ..., H, W, parts]."""
    producers = (value.producer() for value in ancestors(given_inputs(node)[0]) if probe[node.outputs[0]].ndim >= 4)
    return next((earlier.inputs[0] for earlier in producers if earlier is not None and earlier.op_type == "DFT"), None)


def _as_planes(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    return shape[0], int(np.prod(shape[1:-3])), shape[-3], shape[-2]


def _propose_forward(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    maps = _first_of_pair(probe, node)
    if maps is None or node.attributes.get_int("inverse") or probe[maps].shape[-1] != 1:
        return
    _, channels, height, width = shape = _as_planes(probe[maps].shape)

    def build(x: Value, power: float, op: Builder) -> list[Value]:
        planes = op.call(REAL_FFT2, [probe.reshape(op, x, shape)], power=power)
        return [planes, op.Transpose(op.Reshape(planes, [-1, 2, channels * height * (width // 2 + 1)]), perm=[0, 2, 1])]

    # The power 0 comes last, so that a scaling after the transform is folded into the layer.
    for x, power in itertools.product(reversed(probe.sources(maps, probe[maps].size)[:4]), (0.5, 1.0, 0.0)):
        yield Proposal([x], partial(build, x, power))


def _propose_inverse(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    pairs = _first_of_pair(probe, node)
    if pairs is None or not node.attributes.get_int("inverse"):
        return
    (batch, channels, height, bins), width = _as_planes(probe[pairs].shape), probe[node.outputs[0]].shape[-2]
    if bins != width // 2 + 1 or probe[pairs].shape[-1] != 2:
        return
    shape = (batch, 2 * channels, height, bins)

    def build(spectrum: Value, power: float, op: Builder) -> list[Value]:
        if spectrum is pairs:
            separated = op.Transpose(op.Reshape(spectrum, [-1, channels * height * bins, 2]), perm=[0, 2, 1])
            planes = op.Reshape(separated, [-1, *shape[1:]])
        else:
            planes = probe.reshape(op, spectrum, shape)
        return [op.call(INVERSE_REAL_FFT2, [planes], power=power, odd_width=width % 2)]

    as_planes = probe.find_source(pairs, np.moveaxis(probe[pairs], -1, 1).reshape(shape))
    for spectrum, power in itertools.product(filter(None, [as_planes, pairs]), (0.5, 0.0, 1.0)):
        yield Proposal([spectrum], partial(build, spectrum, power))


def _propose_matrix_product(probe: TensorProbe, node: ir.Node) -> Iterator[Proposal]:
    x, given = given_inputs(node)[0], graphs.attributes_of(node)
    signal, result = probe[x], probe[node.outputs[0]]
    length, axis = (None if value is None else probe[value].item() for value in [*node.inputs, None, None][1:3])
    if axis is None:
        axis = given.get("axis", 1 if probe.opset < 20 else -2)
    axis %= signal.ndim
    size, parts = signal.shape[axis], signal.shape[-1]

    def build(op: Builder) -> list[Value]:
        # The matrix's rows are the transforms of each real and each imaginary unit impulse.
        impulses = np.kron(np.eye(size), np.array([[1], [1j]])[:parts])
        inverse = np.fft.irfft if given.get("onesided") else np.fft.ifft
        responses = (inverse if given.get("inverse") else np.fft.fft)(impulses, length)[:, : result.shape[axis]]
        matrix = np.stack([responses.real, responses.imag][: result.shape[-1]], axis=-1)
        order = [*(other for other in range(signal.ndim - 1) if other != axis), axis, signal.ndim - 1]
        kept = [0] * (signal.ndim - 2)
        rows = op.Reshape(op.Transpose(x, perm=order), [*kept, size * parts])
        product = op.Reshape(op.MatMul(rows, matrix.reshape(len(matrix), -1)), [*kept, *matrix.shape[1:]])
        return [op.Transpose(product, perm=np.argsort(order).tolist())]

    if max(size, length or 0) <= _LONGEST_MATRIX:
        yield Proposal([x], build)


REAL_FFT2 = Layer("RealFft2", ("x",), ("power",), _forward, example=LayerExample([(1, 3, 16, 16)], {"power": 0.5}))
INVERSE_REAL_FFT2 = Layer(
    "InverseRealFft2",
    ("spectrum",),
    ("power", "odd_width"),
    _inverse,
    example=LayerExample([(1, 6, 16, 8)], {"power": 0.5, "odd_width": 1}),
)
FAMILY = LayerFamily(
    "edgekit.layers.fourier",
    (REAL_FFT2, INVERSE_REAL_FFT2),
    (
        Pattern(REAL_FFT2.name, "DFT", _propose_forward),
        Pattern(INVERSE_REAL_FFT2.name, "DFT", _propose_inverse),
        Pattern("DFT as a matrix product", "DFT", _propose_matrix_product),
    ),
)
