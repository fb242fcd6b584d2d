"""Exact greedy non-maximum suppression, within each class or across them, in FP32."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.tasks.detection.decode import Candidates, Floats, Indices

_BLOCK = 256
_CORE_SLACK = 0.99  # so that rounding never shrinks a core too far
_LEAST_OVERLAP = 1e-5  # what rounding leaves of oriented boxes that are apart


def iou(first: Floats, second: Floats) -> Floats:
    """Return the intersection over union of boxes whose leading axes broadcast."""
    shared, union = _shared_and_union(first, second)
    return np.divide(shared, np.maximum(union, np.float32(1e-12)))


def suppress(
    candidates: Candidates,
    threshold: float | None,
    limit: int,
    corners: Floats | None = None,
    class_agnostic: bool | None = False,
) -> Indices:
    """Run NMS, and return the rows of the best `limit` survivors, best first. With `corners`, boxes are oriented."""
    order = (-candidates.confidence).argsort(kind="stable")
    if threshold is None or len(order) < 2:
        return order[:limit]
    if class_agnostic:
        candidates = candidates._replace(class_id=np.zeros_like(candidates.class_id))
    if corners is not None:
        return _RotatedSuppression(candidates, threshold, corners).best_survivors(order, limit)
    return _Suppression(candidates, threshold).best_survivors(order, limit)


class _Suppression:
    """NMS for upright boxes.

    A box's core is the box shrunk on every side by half the threshold, as a share of its size. Two boxes can overlap
    by more than the threshold only if their cores meet.
    With the class as a third axis and the far ends negated, the cores of a and b meet if `starts[a] <= ends[b]` in
    all six rows. That one comparison leaves few pairs whose overlap must be worked out.
    """

    def __init__(self, candidates: Candidates, threshold: float) -> None:
        self._xyxy, self._threshold = candidates.xyxy, np.float32(threshold)
        corners = candidates.xyxy.T.copy()
        margin = (corners[2:] - corners[:2]) * np.float32(threshold / 2 * _CORE_SLACK)
        class_id = candidates.class_id[None].astype(np.float32)
        self._starts = np.concatenate([corners[:2] + margin, class_id, margin - corners[2:], -class_id])
        self._ends = -np.concatenate([self._starts[3:], self._starts[:3]])

    def best_survivors(self, order: Indices, limit: int) -> Indices:
        """Run NMS on the better half of `order`, and on the other half only if that left too few."""
        if len(order) <= _BLOCK:
            return order[_survivors(len(order), *self._overlaps(order, order))][:limit]
        half = len(order) // 2
        kept = self.best_survivors(order[:half], limit)
        if len(kept) == limit:
            return kept
        rest = order[half:][self._clear_of(kept, order[half:])]
        return np.concatenate([kept, self.best_survivors(rest, limit - len(kept))])

    def _clear_of(self, kept: Indices, others: Indices) -> NDArray[np.bool_]:
        """Tell which of `others` no kept box suppresses. Each block of neighbours meets only the kept boxes near it."""
        starts, ends = self._starts.take(kept, axis=1), self._ends.take(others, axis=1)
        clear = np.ones(len(others), bool)
        for block in _neighbours(ends[0], ends[1]):
            near = kept[(starts <= ends.take(block, axis=1).max(axis=1, keepdims=True)).all(axis=0)]
            clear[block[self._overlaps(near, others[block])[1]]] = False
        return clear

    def _overlaps(self, first: Indices, second: Indices) -> tuple[Indices, Indices]:
        """Return the positions in `first` and `second` of the pairs of one class that overlap above the threshold."""
        meet = (self._starts.take(first, axis=1)[:, :, None] <= self._ends.take(second, axis=1)[:, None]).all(axis=0)
        rows, columns = np.divmod(meet.ravel().nonzero()[0], max(len(second), 1))
        above = self._above(first[rows], second[columns])
        return rows[above], columns[above]

    def _above(self, first: Indices, second: Indices) -> NDArray[np.bool_]:
        shared, union = _shared_and_union(self._xyxy.take(first, 0), self._xyxy.take(second, 0))
        return (shared > 0) & (shared > self._threshold * union)  # an inside-out box has a negative union


class _RotatedSuppression(_Suppression):
    """NMS for oriented boxes, whose cores are the whole of their upright bounds."""

    def __init__(self, candidates: Candidates, threshold: float, corners: Floats) -> None:
        super().__init__(candidates._replace(xyxy=bounds(corners)), 0)
        self._corners, self._threshold = corners, np.float32(max(threshold, _LEAST_OVERLAP))

    def _above(self, first: Indices, second: Indices) -> NDArray[np.bool_]:
        return rotated_iou(self._corners[first], self._corners[second]) > self._threshold


def _neighbours(x: Floats, y: Floats) -> Iterator[Indices]:
    """Yield blocks of points that lie together, by cutting them into vertical strips and each strip across."""
    across, strip_size = x.argsort(), _BLOCK * math.isqrt(len(x) // _BLOCK + 1)
    for start in range(0, len(x), strip_size):
        strip = across[start : start + strip_size]
        down = strip[y[strip].argsort()]
        yield from (down[first : first + _BLOCK] for first in range(0, len(down), _BLOCK))


def _survivors(count: int, better: Indices, worse: Indices) -> NDArray[np.bool_]:
    """Tell which boxes no better survivor overlaps, given the overlapping pairs. Each round settles another box."""
    ordered = better < worse
    better, worse = better[ordered], worse[ordered]
    alive = np.ones(count, bool)
    while True:
        settled = np.ones(count, bool)
        settled[worse[alive[better]]] = False
        if (settled == alive).all():
            return alive
        alive = settled


def _shared_and_union(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    width = np.minimum(first[..., 2], second[..., 2]) - np.maximum(first[..., 0], second[..., 0])
    height = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    return shared, _area(first) + _area(second) - shared


def _area(boxes: Floats) -> Floats:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def rotated_corners(xyxy: Floats, pivot: Floats, angle: Floats) -> Floats:
    """Return the (N, 4, 2) corners of upright boxes that are each rotated about a point, from x towards y."""
    x, y = xyxy[:, [0, 2, 2, 0]] - pivot[:, :1], xyxy[:, [1, 1, 3, 3]] - pivot[:, 1:]
    cos, sin = np.cos(angle)[:, None], np.sin(angle)[:, None]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=2) + pivot[:, None]


def bounds(corners: Floats) -> Floats:
    """Return the upright box around each set of corners."""
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def rotated_iou(first: Floats, second: Floats) -> Floats:
    """Return the exact intersection over union of rectangles or parallelograms whose leading axes broadcast.

    Where `second` is the unit square, clamping x and y folds the outline of `first` onto the outline of what they
    share. So the shared area is the integral of clamp(x) d clamp(y) along four edges, with no corners to find and sort.
    """
    across, down = _sides(second)
    area, points = _cross(across, down), first - second[..., :1, :]
    x, y = _cross(points, down) / area, _cross(across, points) / area
    shared = np.abs(_along_edges(x, y).sum(axis=-1) * area[..., 0])
    union = (np.abs(area) + np.abs(_cross(*_sides(first))))[..., 0] - shared
    return np.where(shared > 0, shared / union, np.float32(0))  # a box with no area gives NaN, and shares nothing


def _along_edges(x: Floats, y: Floats) -> Floats:
    next_x, next_y = np.roll(x, -1, axis=-1), np.roll(y, -1, axis=-1)
    start, end = y.clip(0, 1), next_y.clip(0, 1)
    ends = [x + (next_x - x) * ((at - y) / (next_y - y)) for at in (start, end)]
    low, high = np.minimum(*ends), np.maximum(*ends)
    inner_low, inner_high = low.clip(0, 1), high.clip(0, 1)
    integral = (inner_high - inner_low) * (inner_high + inner_low) / 2 + np.maximum(high - np.maximum(low, 1), 0)
    mean = np.where(high > low, integral / (high - low), inner_low)
    return np.where(start != end, (end - start) * mean, np.float32(0))


def _sides(corners: Floats) -> tuple[Floats, Floats]:
    return corners[..., 1:2, :] - corners[..., :1, :], corners[..., 3:, :] - corners[..., :1, :]


def _cross(first: Floats, second: Floats) -> NDArray[Any]:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
