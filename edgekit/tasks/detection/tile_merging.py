"""Merging the detections of a frame and of its overlapping tiles, so that each object is reported once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.tasks.detection.decode import Floats, Indices
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou, rotated_iou
from edgekit.tasks.task import Region

_SEAM = 0.015  # a box that ends within this share of a tile from its inner edge may go on beyond it
_BLOCK = 256
_INSIDE = 0.8  # the share of a part that lies on its object; the rest allows for two views' different edges
_SMALL_AREA = 32 * 32  # COCO's small objects, in a network's pixels: those that the whole-frame pass may well miss


class _Sightings(NamedTuple):
    """Which regions found which objects."""

    regions: Sequence[Region]  # the whole frame, then its tiles
    owner: Indices  # for each box of any region, the object that it belongs to
    region: Indices  # for each box, the region that found it
    cut: NDArray[np.bool_]  # for each object, whether a seam cuts it in every view


def merge_tiles(
    parts: Sequence[Detections], regions: Sequence[Region], max_det: int, match: float, class_agnostic: bool = False
) -> Detections:
    """Return one box for each object, from each region's detections in the frame's pixels.

    An object takes its best confidence, and the box of the best region that saw all of it. Where none did, its pieces
    are joined. Boxes of one region have been through NMS, and are never taken for one object. A fragment of a
    larger object is dropped. Boxes of two regions are one object where their IoU is above `match`, and their
    classes are the same or do not count.
    """
    found = Detections.concatenate(parts)
    region = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    limits = _limits(found.xyxy, region, regions)
    cut = np.isfinite(limits).max(axis=1)
    order = np.lexsort((-found.confidence, cut))
    touching = np.hstack([np.empty((2, 0), np.int64), *_touching(found, region, class_agnostic)])
    leader = _leaders(order, region, cut, *_matches(found, touching, limits, match))

    confidence, xyxy = found.confidence.copy(), found.xyxy.copy()
    np.maximum.at(confidence, leader, found.confidence)
    pieces = cut[leader]
    np.minimum.at(xyxy[:, :2], leader[pieces], found.xyxy[pieces, :2])
    np.maximum.at(xyxy[:, 2:], leader[pieces], found.xyxy[pieces, 2:])

    objects, owner = np.unique(leader, return_inverse=True)
    merged = found[objects]
    merged.xyxy, merged.confidence = xyxy[objects], confidence[objects]
    _join_shapes(merged, found, np.where(pieces, leader, -1), objects)
    sightings = _Sightings(regions, owner, region, cut[objects])
    of_one_class = touching[:, np.equal(*found.class_id[touching])]
    kept = np.delete(np.arange(len(objects)), _fragments(merged, sightings, owner[of_one_class], match))
    merged.truncated |= len(kept) > max_det
    return merged[kept[np.argsort(-merged.confidence[kept], kind="stable")[:max_det]]]


def _limits(xyxy: Floats, region: Indices, regions: Sequence[Region]) -> Floats:
    """Return each side of a box where a seam cuts it, and infinitely far out where none does."""
    left_top, size = np.hsplit(np.array(regions, np.float32), 2)
    edges = np.hstack([left_top, left_top + size])
    seams = np.hstack([edges[:, :2] > 0, edges[:, 2:] < edges[:, 2:].max(axis=0)])
    cut = seams[region] & (abs(xyxy - edges[region]) <= _SEAM * np.tile(size, 2)[region])
    return np.where(cut, xyxy, np.array([-np.inf, -np.inf, np.inf, np.inf], np.float32))


def _matches(found: Detections, touching: Indices, limits: Floats, threshold: float) -> tuple[Indices, Indices]:
    """Return the pairs of rows that agree as far as both regions see, the closest pairs first."""
    first, second = touching
    low = np.tile(np.maximum(limits[first, :2], limits[second, :2]), 2)
    high = np.tile(np.minimum(limits[first, 2:], limits[second, 2:]), 2)
    agreement = iou(found.xyxy[first].clip(low, high), found.xyxy[second].clip(low, high))
    if found.xyxyxyxy is not None:  # the bounds of slanted neighbours overlap, even where they do not
        whole = ~(np.isfinite(low) | np.isfinite(high)).any(axis=1)
        agreement[whole] = rotated_iou(found.xyxyxyxy[first[whole]], found.xyxyxyxy[second[whole]])
    closest = np.argsort(-agreement, kind="stable")[: np.count_nonzero(agreement > threshold)]
    return first[closest], second[closest]


def _touching(found: Detections, region: Indices, class_agnostic: bool) -> Iterator[NDArray[Any]]:
    """Yield the pairs of rows of one class and two regions whose boxes intersect, a block of rows at a time."""
    left, top, right, bottom = found.xyxy.T.copy()
    class_id = np.zeros_like(found.class_id) if class_agnostic else found.class_id
    for start in range(0, len(found), _BLOCK):
        rows = slice(start, start + _BLOCK)
        beside = (left < right[rows].max()) & (right > left[rows].min()) & (region > region[start])
        near = np.flatnonzero(beside & (top < bottom[rows].max()) & (bottom > top[rows].min()))
        pairs = (class_id[rows, None] == class_id[near]) & (region[rows, None] < region[near])
        for low, high in ((left, right), (top, bottom)):
            pairs &= (low[rows, None] < high[near]) & (high[rows, None] > low[near])
        ours, theirs = np.nonzero(pairs)
        yield np.stack([ours + start, near[theirs]])


def _leaders(order: Indices, region: Indices, cut: NDArray[np.bool_], first: Indices, second: Indices) -> Indices:
    """Return, for each row, the one among its object's rows that comes first in `order`.

    A piece can match two objects. It never joins them, if each has a whole box and those do not match.
    """
    rank, leader = np.argsort(order).tolist(), list(range(len(order)))
    region_of, is_cut = region.tolist(), cut.tolist()
    groups: dict[int, dict[int, int]] = {}  # by leader: its object's row in each region
    for one, other in zip(first.tolist(), second.tolist(), strict=True):
        better, worse = sorted((leader[one], leader[other]), key=rank.__getitem__)
        ours, theirs = (groups.setdefault(row, {region_of[row]: row}) for row in (better, worse))
        if ours.keys().isdisjoint(theirs) and (is_cut[worse] or not (is_cut[one] or is_cut[other])):
            ours.update(groups.pop(worse))
            for row in theirs.values():
                leader[row] = better
    return np.array(leader, np.int64)


def _join_shapes(merged: Detections, found: Detections, owner: Indices, objects: Indices) -> None:
    """Join the masks, keypoints or oriented boxes of each object that no tile saw whole.

    `merged` holds the rows `objects` of `found`. Where a row is a piece of one, `owner` says of which.
    """
    if found.compact_mask is None and found.keypoints is None and found.xyxyxyxy is None:
        return
    pieces = defaultdict(list)
    for row, one in enumerate(owner.tolist()):
        pieces[one].append(row)
    groups = [pieces[row] or [row] for row in objects.tolist()]
    if found.compact_mask is not None:
        merged.compact_mask = found.compact_mask.united(groups)
    for at, rows in enumerate(groups):
        if len(rows) > 1 and found.keypoints is not None and merged.keypoints is not None:
            views = found.keypoints[rows]  # each point is taken from the piece that sees it best
            merged.keypoints[at] = views[views[..., 2].argmax(axis=0), np.arange(views.shape[1])]
        if len(rows) > 1 and found.xyxyxyxy is not None and merged.xyxyxyxy is not None:
            merged.xyxyxyxy[at] = cv2.boxPoints(cv2.minAreaRect(found.xyxyxyxy[rows].reshape(-1, 2)))


def _fragments(objects: Detections, sightings: _Sightings, touching: Indices, match: float) -> Indices:
    """Return the rows that are parts of larger objects. `touching` holds the pairs of one class that intersect.

    A part lies on a more confident object which more regions found, and the whole-frame pass did not find it.
    That is also true of many a small object in front of a large one, so one of two further signs is needed.
    """
    count = np.bincount(sightings.owner, minlength=len(objects))
    in_frame = np.isin(np.arange(len(objects)), sightings.owner[sightings.region == 0])
    confidence, area = objects.confidence, _areas(objects)
    part, whole = np.hstack([touching, touching[::-1]])
    weaker = ~in_frame[part] & (confidence[part] < confidence[whole]) & (count[part] < count[whole])
    part, whole = np.divmod(np.unique(part[weaker] * len(objects) + whole[weaker]), len(objects))

    # No view shows all of it, and some tile has a box for it in place of one for the larger object.
    mistaken = sightings.cut[part] & _found_without(sightings, part, whole)

    # One tile has a cut or weak box, against the whole-frame pass and two or more tiles. The box is large enough
    # for that pass to have seen it, yet too small to be a neighbour that the larger object half hides.
    doubtful = (count[part] == 1) & (sightings.cut[part] | (confidence[part] < confidence[whole] / 2))
    frame, tile = sightings.regions[0], sightings.regions[-1]
    shrink = min(np.divide(tile[2:], frame[2:]))  # the whole-frame pass shrinks a frame to about a tile's size
    sized = (area[part] * shrink**2 > _SMALL_AREA) & (area[part] < area[whole] / 4)
    contradicted = doubtful & sized & in_frame[whole] & (count[whole] > 2)

    part, whole = part[mistaken | contradicted], whole[mistaken | contradicted]
    return part[_lies_on(objects, area, part, whole, match)]


def _found_without(sightings: _Sightings, part: Indices, whole: Indices) -> NDArray[np.bool_]:
    """Tell, for each pair of objects, whether some region found the first and not the second."""
    found_in = defaultdict(set)
    for one, region in zip(sightings.owner.tolist(), sightings.region.tolist(), strict=True):
        found_in[one].add(region)
    pairs = zip(part.tolist(), whole.tolist(), strict=True)
    return np.array([not found_in[one] <= found_in[other] for one, other in pairs], bool)


def _lies_on(found: Detections, area: Floats, part: Indices, whole: Indices, match: float) -> NDArray[np.bool_]:
    """Tell, for each pair of rows, whether the first is inside the second and too small to be all of it."""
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
    """Return the areas of the oriented boxes where there are any, else of the upright ones."""
    if found.xyxyxyxy is None:
        return np.prod(found.xyxy[:, 2:] - found.xyxy[:, :2], axis=1)
    return np.prod(np.linalg.norm(np.diff(found.xyxyxyxy[:, :3], axis=1), axis=2), axis=1)
