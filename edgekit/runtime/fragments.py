"""Telling a part of a large object, which a tile took for a whole one, from an object in front of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.runtime.inference import Region
from edgekit.tasks.detection.decode import Floats, Indices
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou, rotated_iou

_INSIDE = 0.8  # the share of a part that lies on its object; the rest allows for two views' different edges
_SMALL_AREA = 32 * 32  # COCO's small objects, in a network's pixels: those that the whole-frame pass may well miss


class Views(NamedTuple):
    """Which regions found which objects."""

    regions: Sequence[Region]  # the whole frame, then its tiles
    owner: Indices  # for each box of any region, the object that it belongs to
    region: Indices  # for each box, the region that found it
    cut: NDArray[np.bool_]  # for each object, whether a seam cuts it in every view


def fragments(objects: Detections, views: Views, touching: Indices, match: float) -> Indices:
    """The rows that are parts of other rows. `touching` holds the pairs of one class that intersect.

    A part lies on a more confident object which more regions found, and the whole-frame pass did not find it.
    That is also true of many a small object in front of a large one, so one of two further signs is needed.
    """
    count = np.bincount(views.owner, minlength=len(objects))
    in_frame = np.isin(np.arange(len(objects)), views.owner[views.region == 0])
    confidence, area = objects.confidence, _areas(objects)
    part, whole = np.hstack([touching, touching[::-1]])
    weaker = ~in_frame[part] & (confidence[part] < confidence[whole]) & (count[part] < count[whole])
    part, whole = np.divmod(np.unique(part[weaker] * len(objects) + whole[weaker]), len(objects))

    # No view shows all of it, and some tile has a box for it in place of one for the larger object.
    mistaken = views.cut[part] & _found_without(views, part, whole)

    # One tile has a cut or weak box, against the whole-frame pass and two or more tiles. The box is large enough
    # for that pass to have seen it, yet too small to be a neighbour that the larger object half hides.
    doubtful = (count[part] == 1) & (views.cut[part] | (confidence[part] < confidence[whole] / 2))
    shrink = min(np.divide(views.regions[-1][2:], views.regions[0][2:]))  # a tile stands for the network's input
    sized = (area[part] * shrink**2 > _SMALL_AREA) & (area[part] < area[whole] / 4)
    outvoted = doubtful & sized & in_frame[whole] & (count[whole] > 2)

    part, whole = part[mistaken | outvoted], whole[mistaken | outvoted]
    return part[_lies_on(objects, area, part, whole, match)]


def _found_without(views: Views, part: Indices, whole: Indices) -> NDArray[np.bool_]:
    """For each pair of objects, whether some region found the first and not the second."""
    found_in = defaultdict(set)
    for one, region in zip(views.owner.tolist(), views.region.tolist(), strict=True):
        found_in[one].add(region)
    pairs = zip(part.tolist(), whole.tolist(), strict=True)
    return np.array([not found_in[one] <= found_in[other] for one, other in pairs], bool)


def _lies_on(found: Detections, area: Floats, part: Indices, whole: Indices, match: float) -> NDArray[np.bool_]:
    """For each pair of rows, whether the first is inside the second, and too small to be another view of all of it."""
    if found.xyxyxyxy is None:
        overlap = iou(found.xyxy[part], found.xyxy[whole])
    else:
        overlap = rotated_iou(found.xyxyxyxy[part], found.xyxyxyxy[whole])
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
