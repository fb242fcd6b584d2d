"""ONNX's DFT, which TensorRT lacks. A pair that is a real 2-D transform becomes a layer, and any other a MatMul."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx

from edgekit.compiler import legacy
from edgekit.compiler.fusion.probe import Probe, attributes_of
from edgekit.compiler.fusion.proposals import Proposal, call, shaped
from edgekit.layers.functions import INVERSE_REAL_FFT2, REAL_FFT2, Builder

_LONGEST_MATRIX = 2048  # a complex transform of this length is 64 MB of weights


def _earlier_transform(probe: Probe, node: onnx.NodeProto) -> onnx.NodeProto | None:
    """For a DFT over maps [N, ..., H, W, parts], the one before it."""
    if node.op_type != "DFT" or probe[node.output[0]].ndim < 4:
        return None
    producers = (probe.producers.get(name) for name in probe.ancestors(node.input[0]))
    return next((earlier for earlier in producers if earlier is not None and earlier.op_type == "DFT"), None)


def _as_planes(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    return shape[0], int(np.prod(shape[1:-3])), shape[-3], shape[-2]


def find_real_fft2(probe: Probe, node: onnx.NodeProto) -> Iterator[Proposal]:
    first = _earlier_transform(probe, node)
    if first is None or attributes_of(node).get("inverse") or probe[first.input[0]].shape[-1] != 1:
        return
    maps = probe[first.input[0]]
    _, channels, height, width = shape = _as_planes(maps.shape)

    def build(x: str, power: float, op: Builder) -> list[str]:
        planes = call(op, REAL_FFT2, [shaped(op, probe, x, shape)], power=power)
        return [planes, op.Transpose(op.Reshape(planes, [-1, 2, channels * height * (width // 2 + 1)]), perm=[0, 2, 1])]

    # The powers that take in a scaling after the transform come first.
    for x, power in itertools.product(reversed(probe.sources(first.input[0], maps.size)[:4]), (0.5, 1.0, 0.0)):
        yield Proposal(REAL_FFT2.name, [x], partial(build, x, power))


def find_inverse_real_fft2(probe: Probe, node: onnx.NodeProto) -> Iterator[Proposal]:
    first = _earlier_transform(probe, node)
    if first is None or not attributes_of(node).get("inverse"):
        return
    pairs, width = probe[first.input[0]], probe[node.output[0]].shape[-2]
    batch, channels, height, bins = _as_planes(pairs.shape)
    if bins != width // 2 + 1 or pairs.shape[-1] != 2:
        return
    shape = (batch, 2 * channels, height, bins)

    def build(spectrum: str, power: float, op: Builder) -> list[str]:
        if spectrum == first.input[0]:
            separated = op.Transpose(op.Reshape(spectrum, [-1, channels * height * bins, 2]), perm=[0, 2, 1])
            planes = op.Reshape(separated, [-1, *shape[1:]])
        else:
            planes = shaped(op, probe, spectrum, shape)
        return [call(op, INVERSE_REAL_FFT2, [planes], power=power, odd_width=width % 2)]

    as_planes = probe.holder(first.input[0], np.moveaxis(pairs, -1, 1).reshape(shape))
    for spectrum, power in itertools.product(filter(None, [as_planes, first.input[0]]), (0.5, 0.0, 1.0)):
        yield Proposal(INVERSE_REAL_FFT2.name, [spectrum], partial(build, spectrum, power))


def lower_dft(probe: Probe, node: onnx.NodeProto) -> Iterator[Proposal]:
    if node.op_type != "DFT":
        return
    given, signal, result = attributes_of(node), probe[node.input[0]], probe[node.output[0]]
    length, axis = (probe[name].item() if name else None for name in [*node.input, "", ""][1:3])
    if axis is None:
        axis = given.get("axis", 1 if legacy.opset_of(probe.model) < 20 else -2)
    axis %= signal.ndim
    size, parts = signal.shape[axis], signal.shape[-1]

    def build(op: Builder) -> list[str]:
        """The matrix's rows are the transforms of each real and each imaginary unit impulse."""
        impulses = np.kron(np.eye(size), np.array([[1], [1j]])[:parts])
        inverse = np.fft.irfft if given.get("onesided") else np.fft.ifft
        responses = (inverse if given.get("inverse") else np.fft.fft)(impulses, length)[:, : result.shape[axis]]
        matrix = np.stack([responses.real, responses.imag][: result.shape[-1]], axis=-1)
        order = [*(other for other in range(signal.ndim - 1) if other != axis), axis, signal.ndim - 1]
        kept = [0] * (signal.ndim - 2)
        rows = op.Reshape(op.Transpose(node.input[0], perm=order), [*kept, size * parts])
        product = op.Reshape(op.MatMul(rows, matrix.reshape(len(matrix), -1)), [*kept, *matrix.shape[1:]])
        return [op.Transpose(product, perm=np.argsort(order).tolist())]

    if max(size, length or 0) <= _LONGEST_MATRIX:
        yield Proposal("DFT as a matrix product", node.input[:1], build)
