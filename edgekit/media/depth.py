"""Reducing pixels of more than 8 bits to bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle import Scaling
from edgekit.errors import InputError, option

_MIN_SHARE = 1 / 4  # of the format's range. A 14-bit sensor in a 16-bit file spans less
_PERCENTILES = (1, 99)  # the span leaves out hot pixels, dead pixels and rows of telemetry
_MIN_COLOUR_SHARE = 1 / 8  # even a photograph of fog spans more
_COLOUR_PERCENTILES = (0.1, 99.9)  # the lights of a night scene count
_SAMPLED_PIXELS = 1 << 16


class FlattenedError(InputError):
    """A frame cannot be reduced to 8 bits without a stated scaling."""


def to_bytes(counts: NDArray[Any], name: object, scaling: Scaling | None, bits: int = 16) -> NDArray[np.uint8]:
    """Reduce values to 8 bits by `scaling` or, with none, to the top 8 of their `bits`, unless that flattens them."""
    if counts.dtype.kind == "f" or (counts.dtype != np.uint16 and (counts.min() < 0 or counts.max() > 0xFFFF)):
        return _scale_unknown_range(counts, name, scaling)
    counts = counts.astype(np.uint16, copy=False)
    if scaling:
        return scaling.to_bytes(counts)
    step = math.isqrt(counts.shape[0] * counts.shape[1] // _SAMPLED_PIXELS) or 1
    sample = counts[::step, ::step]
    low, high = np.percentile(sample, _PERCENTILES)
    if high - low < _MIN_SHARE * (1 << bits) and not (_is_photograph(sample, bits) or _is_widened_8_bit(counts, bits)):
        raise FlattenedError(
            f"{name} has {bits}-bit values that lie mostly from {low:.0f} to {high:.0f}, so their high bytes would show"
            f" almost nothing. {_advice()}, or {option('thermal', f'0:{(1 << bits) - 1}')} for an ordinary picture."
        )
    return (counts >> (bits - 8)).astype(np.uint8)


def _is_photograph(counts: NDArray[Any], bits: int) -> bool:
    """Return whether a frame has colour, which no thermal frame has, and some contrast and brightness."""
    if counts.ndim < 3 or (counts == counts[..., :1]).all():
        return False
    low, high = np.percentile(counts, _COLOUR_PERCENTILES) / (1 << bits)
    return bool(high >= _MIN_SHARE and high - low >= _MIN_COLOUR_SHARE)


def _is_widened_8_bit(counts: NDArray[Any], bits: int) -> bool:
    """Return whether these were 8-bit values, whose new low bits are zeros or a copy of the high ones."""
    high, low = np.divmod(counts, 1 << (bits - 8))
    return not low.any() or np.array_equal(low, high >> (16 - bits))


def _scale_unknown_range(values: NDArray[Any], name: object, scaling: Scaling | None) -> NDArray[np.uint8]:
    """Scale floats or signed values, such as temperatures. NaN becomes black."""
    known = values[np.isfinite(values)]
    if not known.size:
        raise InputError(f"{name} holds no value that is a number. Export it again.")
    least, most = known.min(), known.max()
    if not scaling or not (scaling.percentiles or (least < scaling.high and most > scaling.low)):
        raise FlattenedError(
            f"{name} holds {values.dtype} values from {least:g} to {most:g}, of no known range. {_advice()}."
        )
    return scaling.to_bytes(np.nan_to_num(values, nan=least, posinf=most, neginf=least))


def _advice() -> str:
    return f"Convert the model with the scaling that it was trained with, such as {option('thermal', '1%:99%')}"
