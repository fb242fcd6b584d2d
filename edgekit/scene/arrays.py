"""Checking the numbers, arrays and points that callers pass to the scene classes."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.errors import InputError

Array = NDArray[np.float64]


def positive(name: str, value: Any) -> float:
    """Return a finite number above 0 as a float, or raise InputError."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}. Pass a number above 0.")
    return float(value)


def shaped(name: str, values: ArrayLike, *shape: int | None) -> Array:
    """Return an array of finite numbers of this shape, in which None stands for any length, or raise InputError."""
    array = _numbers(name, values)
    if array.ndim != len(shape) or any(size not in (None, had) for size, had in zip(shape, array.shape, strict=True)):
        raise InputError(f"{name} has the shape {array.shape}. Pass the shape {str(shape).replace('None', 'N')}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or an infinite value. Pass finite numbers.")
    return array


def coordinates(values: ArrayLike, axes: int = 2) -> Array:
    """Return one point, or an array of points, with the coordinate axis first. NaN passes through."""
    array = _numbers("The points", values)
    if array.shape[-1:] != (axes,):
        raise InputError(f"The points have the shape {array.shape}. Pass {axes} coordinates along the last axis.")
    return array.transpose(-1, *range(array.ndim - 1))


def _numbers(name: str, values: ArrayLike) -> Array:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as numbers: {error}. Pass an array, or lists of numbers.") from None
