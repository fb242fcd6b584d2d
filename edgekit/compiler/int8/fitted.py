"""The numbers that put a group in INT8."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgekit.compiler.int8.layers import Floats
from edgekit.compiler.int8.placement import Group

# The least normal FP16 number: the scales are given that type too, and a smaller one would lose its digits.
MIN_SCALE = 2.0**-14


@dataclass(frozen=True)
class Weights:
    steps: NDArray[np.int8]
    scales: Floats
    bias: Floats | None = None  # None: the layer keeps its own

    def times(self, factors: Floats) -> "Weights":
        assert self.bias is not None
        return Weights(self.steps, representable(self.scales * factors), self.bias * factors)


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A group with all the numbers that INT8 needs."""

    group: Group
    scale: float
    weights: dict[str, Weights]  # by layer
    gains: dict[str, Floats]  # by entering tensor and channel, shaped to broadcast; the readers' weights undo them
    shift: int = 0  # steps added to every entering tensor; the readers' biases undo it

    @property
    def padding(self) -> tuple[int, ...]:
        """What has to be added before the shift, because a layer's own padding would not be shifted."""
        return (self.group.layers[0].padding or ()) if self.shift else ()


def representable(scales: Floats | float) -> Floats:
    """The nearest scales that FP16 holds exactly, so that typing the graph as FP16 moves no step."""
    return np.clip(scales, MIN_SCALE, 65504).astype(np.float16).astype(np.float32)


def fake_quantize(values: Floats, scale: float) -> Floats:
    steps = np.rint(values / np.float32(scale))
    return steps.clip(-128, 127, out=steps) * np.float32(scale)
