"""Masks, keypoints and oriented boxes, from the extra channels of the cells that survive.

The CUDA path gathers the same `Survivors` on the GPU, and finishes them here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import Extras, Head, ModelSpec
from edgekit.tasks.detection.decode import Floats, Indices, cell_positions, extra_channels, not_finite, sigmoid
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.masks import Masks, Patch
from edgekit.tasks.detection.nms import bounds, rotated_corners


class MaskLogits(NamedTuple):
    """Each survivor's logits in a window of the prototypes: under its box, and one further for interpolation."""

    windows: NDArray[Any]  # left, top, right, bottom
    logits: Sequence[Floats]
    grid: tuple[int, int]  # the prototypes' columns and rows


class Survivors(NamedTuple):
    """The candidates that NMS kept, with their raw extra channels."""

    cells: Indices  # counted through all levels
    xyxy: Floats  # in network pixels, unclipped and not yet rotated
    channels: Floats
    masks: MaskLogits | None = None


def gather(outputs: Tensors, spec: ModelSpec, cells: Indices, xyxy: Floats) -> Survivors:
    """Read the extra channels of these cells and, if the head has masks, compute their logits."""
    head, recipe = spec.head, spec.recipes[0]
    assert head
    channels = extra_channels(outputs, head, cells)
    if not _extras(head).prototypes:
        return Survivors(cells, xyxy, channels)
    prototypes = outputs[_extras(head).prototypes]
    grid = np.array(prototypes.shape[:0:-1])
    under = np.floor(xyxy * np.tile(grid / (recipe.width, recipe.height), 2).astype(np.float32) - np.float32(0.5))
    start = under[:, :2].clip(0, grid - 1)
    windows = np.hstack([start, (under[:, 2:] + 2).clip(start + 1, grid)]).astype(np.int32)
    return Survivors(cells, xyxy, channels, mask_logits(prototypes, channels, windows))


def mask_logits(prototypes: NDArray[Any], channels: Floats, windows: NDArray[Any]) -> MaskLogits:
    """Combine the prototypes by each survivor's coefficients, inside its window."""
    logits = [
        np.einsum("c,cyx->yx", weights, prototypes[:, top:bottom, left:right], dtype=np.float32)
        for weights, (left, top, right, bottom) in zip(channels, windows.tolist(), strict=True)
    ]
    return MaskLogits(windows, logits, (prototypes.shape[2], prototypes.shape[1]))


def keypoints_of(head: Head, survivors: Survivors) -> Floats:
    """Return (N, K, 3) keypoints: x and y in network pixels, and how likely the point is to be visible."""
    extras = _extras(head)
    raw = survivors.channels.reshape(-1, extras.channels // extras.point_channels, extras.point_channels)
    grid, stride, anchor = (pairs[:, None] for pairs in cell_positions(head, survivors.cells))
    points = np.ones((*raw.shape[:2], 3), np.float32)
    moved = extras.gain * (raw[..., 1::-1] if head.y_first else raw[..., :2])
    if extras.unit == "stride":
        points[..., :2] = (grid + moved + extras.offset) * stride
    elif extras.unit == "anchor":
        points[..., :2] = (grid + extras.offset) * stride + moved * anchor
    else:
        corner, far_corner = survivors.xyxy[:, None, :2], survivors.xyxy[:, None, 2:]
        points[..., :2] = corner + (moved + extras.offset) * (far_corner - corner)
    if extras.visibility:
        with np.errstate(over="ignore"):
            points[..., 2] = sigmoid(raw[..., 2])
    return points


@np.errstate(over="ignore")
def angles_of(head: Head, survivors: Survivors) -> Floats:
    """Return the oriented boxes' angles, in radians."""
    extras, raw = _extras(head), survivors.channels[:, 0]
    if not np.isfinite(raw).all():
        raise not_finite()
    return extras.gain * (sigmoid(raw) if extras.sigmoid else raw) + extras.offset


def corners_of(head: Head, survivors: Survivors) -> Floats:
    """Return the oriented boxes' (N, 4, 2) corners, in network pixels."""
    grid, stride, _ = cell_positions(head, survivors.cells)
    return rotated_corners(survivors.xyxy, (grid + head.cell_offset) * stride, angles_of(head, survivors))


def with_extras(
    found: Detections, survivors: Survivors, spec: ModelSpec, frame_size: tuple[int, int] | None
) -> Detections:
    """Add masks, keypoints or oriented boxes to `found`, which is in a frame's pixels or else in the network's."""
    head, recipe = spec.head, spec.recipes[0]
    assert head
    logits = survivors.masks.logits if survivors.masks else ()
    if not all(np.isfinite(values).all() for values in (survivors.channels, *logits)):
        raise not_finite()
    size = frame_size or (recipe.width, recipe.height)
    left, top, width, height = recipe.place(*size)
    origin, scale = np.array([(left, top), (size[0] / width, size[1] / height)], np.float32)
    if survivors.masks:
        step = scale.astype(np.float64) * (recipe.width, recipe.height) / survivors.masks.grid
        corners = (survivors.masks.windows[:, :2] * step - origin * scale).tolist()
        boxes = found.xyxy.round().astype(np.int64).tolist()
        patches = [[Patch(*one)] for one in zip(logits, corners, [step.tolist()] * len(boxes), boxes, strict=True)]
        return replace(found, compact_mask=Masks(patches, *size))
    if _extras(head).kind == "keypoints":
        points = keypoints_of(head, survivors)
        points[..., :2] = ((points[..., :2] - origin) * scale).clip(0, size)
        return replace(found, keypoints=points)
    outlines = (corners_of(head, survivors) - origin) * scale
    return replace(found, xyxy=bounds(outlines).clip(0, np.array(size * 2, np.float32)), xyxyxyxy=outlines)


def _extras(head: Head) -> Extras:
    assert head.extras
    return head.extras
