"""Dense outputs back to the frame's size, from one run or blended from tiles."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import Map, Recipe
from edgekit.tasks.detection.decode import Floats, not_finite, sigmoid
from edgekit.tasks.detection.masks import resampled
from edgekit.tasks.task import Region


def resize_maps(
    maps: Sequence[Map], recipe: Recipe, runs: Sequence[Tensors], regions: Sequence[Region]
) -> list[NDArray[Any]]:
    """Return a frame-sized array for each map, from the outputs on regions that cover the frame, row by row."""
    width, height = regions[-1][0] + regions[-1][2], regions[-1][1] + regions[-1][3]
    arrays = []
    for one in maps:
        tensors = [one.planes(outputs[one.output]) for outputs in runs]
        if not all(np.isfinite(tensor).all() for tensor in tensors):
            raise not_finite()
        shape, dtype = one.result(width, height)
        planes: Iterator[Floats]
        if len(runs) == 1:
            planes = (_resized(plane, one, recipe, width, height) for plane in tensors[0])
        else:
            planes = _blended(tensors, one, recipe, regions, (height, width))
        arrays.append(_map_from_planes(one, planes, np.zeros(shape, dtype)))
    return arrays


def _map_from_planes(one: Map, planes: Iterator[Floats], out: NDArray[Any]) -> NDArray[Any]:
    """Fill `out` a plane at a time, so that memory does not grow with the number of classes."""
    if one.kind == "classes":
        best = next(planes)
        for class_id, plane in enumerate(planes, 1):
            np.putmask(out, plane > best, class_id)
            np.maximum(best, plane, out=best)
    elif one.kind == "image":
        channels = np.atleast_3d(out).transpose(2, 0, 1)[:: -1 if one.rgb else 1]
        for channel, plane, gain, bias in zip(channels, planes, one.gain, one.bias, strict=True):
            channel[...] = np.rint((plane * np.float32(gain) + np.float32(bias)).clip(0, 255))
    else:
        for channel, plane in zip(out.reshape(-1, *out.shape[-2:]), planes, strict=True):
            channel[...] = sigmoid(plane.clip(-80, None)) if one.logits else plane
    return out


def _blended(
    tensors: Sequence[Floats], one: Map, recipe: Recipe, regions: Sequence[Region], shape: tuple[int, int]
) -> Iterator[Floats]:
    """Yield each channel at the frame's size. A tile's weight falls linearly towards its edges, where it sees least."""
    sizes = {(width, height) for _, _, width, height in regions}
    weights = {(width, height): np.outer(_tent(height), _tent(width)) for width, height in sizes}
    total = np.zeros(shape, np.float32)
    for x, y, width, height in regions:
        total[y : y + height, x : x + width] += weights[width, height]
    for channel in range(one.channels):
        plane = np.zeros(shape, np.float32)
        for tensor, (x, y, width, height) in zip(tensors, regions, strict=True):
            tile = _resized(tensor[channel], one, recipe, width, height)
            plane[y : y + height, x : x + width] += tile * weights[width, height]
        plane /= total
        yield plane


def _tent(length: int) -> Floats:
    return np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1)).astype(np.float32)


def _resized(plane: Floats, one: Map, recipe: Recipe, width: int, height: int) -> Floats:
    """Resize the part of a plane that the frame filled. Cells that lie wholly in the padding are never read."""
    placed = recipe.place(width, height)
    width, height = width * one.enlargement, height * one.enlargement
    columns, x = _sample_positions(placed.left, placed.width, one.width, recipe.width, width)
    rows, y = _sample_positions(placed.top, placed.height, one.height, recipe.height, height)
    picture = plane[rows, columns].astype(np.float32)
    if picture.size * recipe.width * recipe.height == plane.size * placed.width * placed.height:
        return np.asarray(cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR), np.float32)
    return resampled(resampled(picture.T, x).T, y)  # the picture's edge cuts through cells


def _sample_positions(start: int, length: int, cells: int, side: int, pixels: int) -> tuple[slice, NDArray[Any]]:
    """Return the cells that the picture touches, and where among them each pixel's centre lies."""
    first, end = start * cells // side, -(-(start + length) * cells // side)
    return slice(first, end), (start + (np.arange(pixels) + 0.5) * length / pixels) * cells / side - 0.5 - first
