"""A network's raw outputs reduced to what a self-test stores, and the distances between two such summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_SAMPLED_VALUES = 2048
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall evenly on every axis of any shape


@dataclass(frozen=True)
class Summary:
    """One sample's outputs, as a self-test stores them."""

    outputs: dict[str, Floats]  # up to 2,048 values of each, or NaN if any of its values is not finite
    classes: Floats  # two rows, with each class's highest logit and the logarithm of its logits' deviation

    @property
    def finite(self) -> bool:
        """Whether no output held NaN or an infinite value."""
        return all(np.isfinite(values).all() for values in self.outputs.values())


@dataclass(frozen=True)
class Distances:
    """How far one sample's summary is from another's, or may be."""

    outputs: dict[str, float]  # root-mean-square, as a share of that output's spread
    classes: Floats  # the absolute difference of each statistic

    @classmethod
    def between(cls, expected: Summary, actual: Summary, spreads: dict[str, float]) -> "Distances":
        """Measure the distances between two summaries. NaN counts as infinitely far."""
        outputs = {
            name: rms(*_without_ties(values, actual.outputs[name])) / spreads[name]
            for name, values in expected.outputs.items()
        }
        return cls(outputs, np.nan_to_num(np.abs(expected.classes - actual.classes), nan=np.inf))


def spreads_of(summaries: Sequence[Summary]) -> dict[str, float]:
    """Return each output's spread over all samples."""
    return {name: spread([one.outputs[name] for one in summaries]) for name in summaries[0].outputs}


def rms(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the root-mean-square difference, which is infinite if either holds NaN."""
    with np.errstate(invalid="ignore"):
        error = float(np.sqrt(np.mean(np.square(np.subtract(first, second, dtype=np.float64)))))
    return error if np.isfinite(error) else np.inf


def spread(arrays: Sequence[NDArray[Any]]) -> float:
    """Return the standard deviation over equally large arrays, but at least a tenth of their mean magnitude.

    That floor is for a level that never fires: it is nearly constant, so rounding would dwarf its deviation.
    """
    doubles = (values.astype(np.float64) for values in arrays)  # one at a time, to save memory
    means, variances, sizes = np.array([(one.mean(), one.var(), np.abs(one).mean()) for one in doubles]).T
    return float(max(np.sqrt(variances.mean() + means.var()), 0.1 * sizes.mean(), 1e-6))


def sampled(tensor: NDArray[Any]) -> Floats:
    """Return the values of an output that a summary keeps."""
    values = tensor.ravel()
    if values.size > _SAMPLED_VALUES:
        values = values[(np.arange(_SAMPLED_VALUES) * _GOLDEN_RATIO % 1 * values.size).astype(np.int64)]
    return values.astype(np.float32) if np.isfinite(tensor).all() else np.full(values.size, np.nan, np.float32)


def class_statistics(logits: Floats) -> Floats:
    """Return each row's highest logit, which a capped class loses, and its log deviation, which a constant one does."""
    deviations = logits.std(axis=1, dtype=np.float64)
    # The added term keeps rounding from showing in a class that was never trained, and so is nearly constant.
    return np.array([logits.max(axis=1), np.log(deviations + 0.1 * spread(list(logits)))], np.float32)


def _without_ties(expected: Floats, actual: Floats) -> tuple[Floats, Floats]:
    """Leave out up to 1% of whole numbers: those from an ArgMax or a threshold jump where rounding breaks a tie."""
    if not np.array_equal(expected, expected.round()):
        return expected, actual
    # A sparse mask must still fail when it comes out empty.
    ties = min(1 + expected.size // 100, int(np.sum(expected != np.median(expected))) // 8)
    kept = np.argsort(np.abs(expected - actual))[: expected.size - ties]
    return expected[kept], actual[kept]
