"""INT8 weights that make up for the rounding of the layer's input, and for their own."""

import numpy as np

from edgekit.compiler.int8.fitted import Weights, fake_quantize, representable
from edgekit.compiler.int8.histogram import Doubles
from edgekit.compiler.int8.layers import Floats, WeightedLayer
from edgekit.compiler.int8.ranges import Range

_MAX_BLOCK = 576  # inputs whose covariances are kept together; memory and time grow with its square
_DAMPING = 1e-4
_CHUNK_ELEMENTS = 1 << 21


class GptqSolver:
    """Sums over patches of a layer's quantized input, and over the error that quantizing it makes in the output."""

    def __init__(self, layer: WeightedLayer, chosen: Range) -> None:
        self.source, self.scale, self.gains = layer, chosen.scale, chosen.gains.get(layer.input)
        self.offset = np.float32(chosen.shift * chosen.scale)
        self.layer = layer = layer if self.gains is None else layer.undoing(self.gains)
        groups, outputs = layer.matrix(layer.weights).shape[:2]
        size = _block_size(layer)
        by_block = layer.matrix(layer.weights).reshape(groups, outputs, -1, size).swapaxes(1, 2)
        self.weights = by_block.reshape(-1, outputs, size)
        self.count = 0
        self.centre: Floats | None = None  # near the mean, so that FP32 sums keep the variance's digits
        self.inputs = np.zeros((len(self.weights), size, 1))
        self.errors = np.zeros((len(self.weights), outputs, 1))
        self.gram = np.zeros((len(self.weights), size, size), np.float32)
        self.cross = np.zeros_like(self.weights)

    @staticmethod
    def bytes_for(layer: WeightedLayer, chosen: Range) -> int:
        groups, _, inputs, taps = layer.matrix(layer.weights).shape
        gram = 4 * groups * inputs * taps * _block_size(layer)
        return gram + layer.weights.nbytes * (2 if layer.input in chosen.gains else 1)

    def add(self, patches: Floats) -> None:
        if self.gains is not None:
            patches = patches * self.gains.repeat(len(patches) // len(self.gains))[:, None]
        exact = patches.reshape(len(self.weights), -1, patches.shape[1])
        rounded = fake_quantize(exact + self.offset, self.scale) - self.offset
        errors = self.weights @ (exact - rounded)
        if self.centre is None:
            self.centre = rounded.mean(axis=2, keepdims=True)
        rounded -= self.centre
        self.count += patches.shape[1]
        self.inputs += rounded.sum(axis=2, keepdims=True)
        self.errors += errors.sum(axis=2, keepdims=True)
        for blocks in self._chunks():
            self.gram[blocks] += rounded[blocks] @ rounded[blocks].swapaxes(1, 2)
            self.cross[blocks] += errors[blocks] @ rounded[blocks].swapaxes(1, 2)

    def solve(self) -> Weights:
        """Refit the weights to the quantized input by least squares, round them, and put the mean error in the bias.

        This uses the sums up.
        """
        layer, (_, outputs, size) = self.layer, self.weights.shape
        if self.centre is None:
            return round_to_nearest(layer)
        mean, mean_error = self.inputs / self.count + self.centre, self.errors / self.count
        refitted, factors = [], self.gram
        for blocks in self._chunks():
            weights, factors[blocks] = self._refit(blocks, mean[blocks], mean_error[blocks])
            refitted.append(weights)
        del self.cross

        peaks = np.concatenate([np.abs(weights).max(axis=2) for weights in refitted])
        scales = representable(peaks.reshape(layer.groups, -1, outputs).max(axis=1) / 127)
        block_scales = scales.repeat(len(self.weights) // layer.groups, axis=0)[:, :, None]
        steps, missing = np.empty(self.weights.shape, np.int8), mean_error
        for blocks in self._chunks():
            rounded = _round_in_turn(refitted.pop(0) / block_scales[blocks], factors[blocks])
            missing[blocks] += (self.weights[blocks] - rounded * block_scales[blocks]) @ mean[blocks]
            missing[blocks] -= self.offset * rounded.sum(axis=2, keepdims=True) * block_scales[blocks]
            steps[blocks] = rounded
        if (bias := layer.bias) is not None:
            bias = (bias + missing.reshape(layer.groups, -1, outputs).sum(axis=1).ravel()).astype(np.float32)
        rows = steps.reshape(layer.groups, -1, outputs, size).swapaxes(1, 2)
        laid_out = rows.reshape(layer.weights.swapaxes(0, layer.axis).shape).swapaxes(0, layer.axis)
        return Weights(laid_out, scales.ravel(), bias)

    def _refit(self, blocks: slice, mean: Doubles, mean_error: Doubles) -> tuple[Doubles, Floats]:
        """These blocks' weights, and how a rounding error in one input's is shared among the later ones."""
        shift = self.inputs[blocks] / self.count
        covariance = self.gram[blocks] / self.count - shift * shift.swapaxes(1, 2)
        cross = self.cross[blocks] / self.count - mean_error * shift.swapaxes(1, 2)
        if self.layer.bias is None:
            covariance += mean * mean.swapaxes(1, 2)
            cross += mean_error * mean.swapaxes(1, 2)
        # Directions that the frames hardly showed are trusted the less, the fewer patches there are for each input.
        variances = np.einsum("bii->bi", covariance)
        doubt = _DAMPING + variances.shape[1] / self.count
        variances += _DAMPING * variances.mean(axis=1, keepdims=True) + doubt * 0.01 * variances + doubt * self.scale**2
        inverse = np.linalg.inv(covariance)
        factor = np.linalg.cholesky((inverse + inverse.swapaxes(1, 2)) / 2)
        factor = factor / np.einsum("bii->bi", factor)[:, None, :]
        return np.asarray(self.weights[blocks] + cross @ inverse, np.float64), factor.astype(np.float32)

    def _chunks(self) -> list[slice]:
        """A few blocks at a time, since solving makes several copies of them in double precision."""
        count, outputs, size = self.weights.shape
        step = max(1, _CHUNK_ELEMENTS // (size * (size + outputs)))
        return [slice(start, start + step) for start in range(0, count, step)]


def _block_size(layer: WeightedLayer) -> int:
    inputs, taps = layer.matrix(layer.weights).shape[2:]
    fitting = [size for size in range(1, min(inputs, _MAX_BLOCK // taps) + 1) if inputs % size == 0]
    return max(fitting, default=1) * taps


def round_to_nearest(layer: WeightedLayer) -> Weights:
    others = tuple(axis for axis in range(layer.weights.ndim) if axis != layer.axis)
    scales = representable(np.abs(layer.weights).max(axis=others, keepdims=True) / 127)
    return Weights(np.rint(layer.weights / scales).clip(-127, 127).astype(np.int8), scales.ravel())


def _round_in_turn(values: Doubles, factor: Floats) -> Doubles:
    """Round one input's weights at a time; those still to come take up the error (GPTQ, Frantar et al. 2022)."""
    columns = values.swapaxes(1, 2).astype(np.float32, order="C")
    errors = np.zeros_like(columns)
    for index in range(columns.shape[1]):
        wanted = columns[:, index] - (factor[:, index, None, :index] @ errors[:, :index])[:, 0]
        columns[:, index] = np.rint(wanted).clip(-127, 127)
        errors[:, index] = wanted - columns[:, index]
    return columns.swapaxes(1, 2).astype(np.float64)
