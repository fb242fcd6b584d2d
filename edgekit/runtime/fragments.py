"""Telling a part of a large object, which a tile took for a whole one, from an object in front of it."""

import numpy as np
from numpy.typing import NDArray

from edgekit.runtime.cpu.decode import Floats, Indices
from edgekit.runtime.cpu.nms import iou
from edgekit.runtime.cpu.rotated import rotated_iou
from edgekit.runtime.detections import Detections

_INSIDE = 0.8  # the share of a part that lies on its object; the rest allows for two views' different edges


def lies_on(found: Detections, part: Indices, whole: Indices, match: float) -> NDArray[np.bool_]:
    """For each pair of rows, whether the first is inside the second, and too small to be another view of all of it."""
    if found.xyxyxyxy is None:
        overlap = iou(found.xyxy[part], found.xyxy[whole])
    else:
        overlap = rotated_iou(found.xyxyxyxy[part], found.xyxyxyxy[whole])
    area = _areas(found)
    shared = overlap * (area[part] + area[whole]) / (1 + overlap)
    inside = (overlap <= match) & (area[part] < area[whole]) & (shared > _INSIDE * area[part])
    if (masks := found.compact_mask) is not None:
        for pair in np.flatnonzero(inside):
            ours, theirs = (masks.crop(row, masks.bounds(part[pair])) for row in (part[pair], whole[pair]))
            inside[pair] = np.count_nonzero(ours & theirs) >= _INSIDE * np.count_nonzero(ours)
    return inside


def _areas(found: Detections) -> Floats:
    """Of the oriented boxes where there are any, else of the upright ones."""
    if found.xyxyxyxy is None:
        return np.prod(found.xyxy[:, 2:] - found.xyxy[:, :2], axis=1)
    return np.prod(np.linalg.norm(np.diff(found.xyxyxyxy[:, :3], axis=1), axis=2), axis=1)
