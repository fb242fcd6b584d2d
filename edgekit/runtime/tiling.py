"""Cutting a large frame into overlapping tiles, and joining what the tiles and the whole frame show."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.arguments import parse_size
from edgekit.bundle import Recipe
from edgekit.errors import InputError
from edgekit.runtime.fragments import Views, fragments
from edgekit.runtime.inference import Region
from edgekit.runtime.pieces import join_shapes
from edgekit.tasks.detection.decode import Floats, Indices
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou, rotated_iou
from edgekit.tasks.task import CallOptions

MAX_TILES = 1024
MIN_SIDE = 16
_SEAM = 0.015  # a box that ends within this share of a tile from its inner edge may go on beyond it
_BLOCK = 256


@dataclass(frozen=True)
class Tiling:
    """What `detector(frame, tile=...)` takes when a size alone is not enough."""

    size: int | tuple[int, int] | None = None  # a side, or (width, height); None: the network's input size
    overlap: float = 0.2  # the least share of a tile that its neighbour also covers
    match: float = 0.5  # the IoU above which boxes of two tiles are one object

    def __post_init__(self) -> None:
        sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
        usable = len(sides) == 2 and all(isinstance(side, numbers.Integral) and int(side) >= MIN_SIDE for side in sides)
        if self.size is not None and not usable:
            raise InputError(
                f"The tile size is {self.size!r}. Pass a side, or a width and a height, in whole pixels"
                f" and at least {MIN_SIDE}."
            )
        for name, value, most in (("overlap", self.overlap, 0.75), ("match", self.match, 1)):
            if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
                raise InputError(f"The tiles' {name} is {value!r}. Pass a number from 0 to {most}.")

    @classmethod
    def parse(cls, text: str) -> "Tiling":
        """From a command line."""
        return cls(None if text.strip().lower() == "auto" else parse_size("tile", text, square=True))


Tile = bool | int | tuple[int, int] | Tiling


def regions(width: int, height: int, tile: Tile, recipe: Recipe) -> list[Region]:
    """The whole frame, then its tiles row by row. In a frame with even sides all edges are even, as NV12 needs."""
    tiling = _tiling(tile)
    size = tiling.size or (recipe.width, recipe.height)
    tile_width, tile_height = size if isinstance(size, tuple | list) else (size, size)
    columns, rows = _spans(width, int(tile_width), tiling.overlap), _spans(height, int(tile_height), tiling.overlap)
    count = len(columns) * len(rows)
    if count > MAX_TILES:
        raise InputError(
            f"A {width}x{height} frame needs {count} tiles of {tile_width}x{tile_height}, and the limit is"
            f" {MAX_TILES}. Use larger tiles or less overlap."
        )
    tiles = [(left, top, across, down) for top, down in rows for left, across in columns]
    return [(0, 0, width, height), *tiles] if count > 1 else tiles


def merge(parts: Sequence[Detections], regions: Sequence[Region], options: CallOptions, tile: Tile) -> Detections:
    """One box for each object, from each region's detections in the frame's pixels.

    An object takes its best confidence, and the box of the best region that saw all of it. Where none did, its pieces
    are joined. Boxes of one region have been through NMS, and are never taken for one object. A fragment of a
    larger object is dropped.
    """
    found = Detections.concatenate(parts)
    region = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    limits = _limits(found.xyxy, region, regions)
    cut = np.isfinite(limits).max(axis=1)
    order = np.lexsort((-found.confidence, cut))
    touching, match = np.hstack([np.empty((2, 0), np.int64), *_touching(found, region)]), _tiling(tile).match
    leader = _leaders(order, region, cut, *_matches(found, touching, limits, match))

    confidence, xyxy = found.confidence.copy(), found.xyxy.copy()
    np.maximum.at(confidence, leader, found.confidence)
    pieces = cut[leader]
    np.minimum.at(xyxy[:, :2], leader[pieces], found.xyxy[pieces, :2])
    np.maximum.at(xyxy[:, 2:], leader[pieces], found.xyxy[pieces, 2:])

    objects, owner = np.unique(leader, return_inverse=True)
    merged = found[objects]
    merged.xyxy, merged.confidence = xyxy[objects], confidence[objects]
    join_shapes(merged, found, np.where(pieces, leader, -1), objects)
    views = Views(regions, owner, region, cut[objects])
    kept = np.delete(np.arange(len(objects)), fragments(merged, views, owner[touching], match))
    merged.truncated |= len(kept) > options.max_det
    return merged[kept[np.argsort(-merged.confidence[kept], kind="stable")[: options.max_det]]]


def _tiling(tile: Any) -> Tiling:
    return tile if isinstance(tile, Tiling) else Tiling(None if tile is True else tile)


def _spans(length: int, side: int, overlap: float) -> list[tuple[int, int]]:
    """The start and length of the fewest tiles that cover a side, evenly spread."""
    side += side % 2
    if side >= length:
        return [(0, length)]
    spare, stride = length - side, (side - math.ceil(side * overlap)) // 2 * 2
    steps = math.ceil(spare / stride)
    return [*((math.ceil(step * spare / steps / 2) * 2, side) for step in range(steps)), (spare, side)]


def _limits(xyxy: Floats, region: Indices, regions: Sequence[Region]) -> Floats:
    """Each side of a box where a seam cuts it, and infinitely far out where none does."""
    left_top, size = np.hsplit(np.array(regions, np.float32), 2)
    edges = np.hstack([left_top, left_top + size])
    seams = np.hstack([edges[:, :2] > 0, edges[:, 2:] < edges[:, 2:].max(axis=0)])
    cut = seams[region] & (abs(xyxy - edges[region]) <= _SEAM * np.tile(size, 2)[region])
    return np.where(cut, xyxy, np.array([-np.inf, -np.inf, np.inf, np.inf], np.float32))


def _matches(found: Detections, touching: Indices, limits: Floats, threshold: float) -> tuple[Indices, Indices]:
    """Pairs of rows that agree as far as both regions see, the closest pairs first."""
    first, second = touching
    low = np.tile(np.maximum(limits[first, :2], limits[second, :2]), 2)
    high = np.tile(np.minimum(limits[first, 2:], limits[second, 2:]), 2)
    agreement = iou(found.xyxy[first].clip(low, high), found.xyxy[second].clip(low, high))
    if found.xyxyxyxy is not None:  # the bounds of slanted neighbours overlap, even where they do not
        whole = ~(np.isfinite(low) | np.isfinite(high)).any(axis=1)
        agreement[whole] = rotated_iou(found.xyxyxyxy[first[whole]], found.xyxyxyxy[second[whole]])
    closest = np.argsort(-agreement, kind="stable")[: np.count_nonzero(agreement > threshold)]
    return first[closest], second[closest]


def _touching(found: Detections, region: Indices) -> Iterator[NDArray[Any]]:
    """Pairs of rows of one class and two regions whose boxes intersect. A block's rows lie close together."""
    left, top, right, bottom = found.xyxy.T.copy()
    for start in range(0, len(found), _BLOCK):
        rows = slice(start, start + _BLOCK)
        beside = (left < right[rows].max()) & (right > left[rows].min()) & (region > region[start])
        near = np.flatnonzero(beside & (top < bottom[rows].max()) & (bottom > top[rows].min()))
        pairs = (found.class_id[rows, None] == found.class_id[near]) & (region[rows, None] < region[near])
        for low, high in ((left, right), (top, bottom)):
            pairs &= (low[rows, None] < high[near]) & (high[rows, None] > low[near])
        ours, theirs = np.nonzero(pairs)
        yield np.stack([ours + start, near[theirs]])


def _leaders(order: Indices, region: Indices, cut: NDArray[np.bool_], first: Indices, second: Indices) -> Indices:
    """For each row, the one among its object's rows that comes first in `order`.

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
