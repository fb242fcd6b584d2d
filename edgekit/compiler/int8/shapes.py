"""The overlap that a change of masks, keypoints or angles can be expected to lose.

A detection is compared with the other network's from the same cell, so that NMS's choice of a cell is no error.
"""

from typing import NamedTuple

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import Head, ModelSpec
from edgekit.tasks.detection.decode import Candidates, Floats, Indices
from edgekit.tasks.detection.extras import MaskLogits, Survivors, corners_of, gather, keypoints_of
from edgekit.tasks.detection.matching import keypoint_similarity
from edgekit.tasks.detection.nms import rotated_iou, suppress

_OUTLINE_ERROR = 0.15  # the overlap that a right oriented box lacks against its label


class Shapes(NamedTuple):
    head: Head
    survivors: Survivors


def surviving_shapes(
    outputs: Tensors, spec: ModelSpec, candidates: Candidates, cells: Indices, iou: float | None, limit: int
) -> tuple[Indices, Shapes]:
    """The candidates that NMS keeps, and their shapes."""
    assert spec.head
    corners = corners_of(spec.head, gather(outputs, spec, cells, candidates.xyxy)) if spec.head.oriented else None
    kept = suppress(candidates, iou, limit, corners)
    return kept, Shapes(spec.head, gather(outputs, spec, cells[kept], candidates.xyxy[kept]))


def shape_losses(shapes: Shapes, others: Shapes, confidence: Floats) -> Floats:
    """For each of `shapes`. One whose cell the other network did not keep gets the mean of the rest."""
    (head, ours), theirs = shapes, others.survivors
    rows, partners = np.nonzero(ours.cells[:, None] == theirs.cells)
    if not len(rows):
        return np.zeros(len(ours.cells), np.float32)
    # With our boxes on both sides, since a moved box has a cost of its own.
    pair = [
        Survivors(ours.cells[rows], ours.xyxy[rows], one) for one in (ours.channels[rows], theirs.channels[partners])
    ]
    if ours.masks and theirs.masks:
        matches = zip(rows.tolist(), partners.tolist(), strict=True)
        lost = np.array([_mask_loss(ours.masks, row, theirs.masks, other) for row, other in matches])
    elif head.oriented:
        first, second = (corners_of(head, one) for one in pair)
        moved = np.where((first == second).all(axis=(1, 2)), 0, 1 - rotated_iou(first, second)).clip(0)
        lost = moved + _OUTLINE_ERROR * np.expm1(-moved / _OUTLINE_ERROR)
    else:
        lost = 1 - keypoint_similarity(keypoints_of(head, pair[0]), keypoints_of(head, pair[1]), pair[0].xyxy)
    losses = np.full(len(ours.cells), np.average(lost, weights=confidence[rows]), np.float32)
    losses[rows] = lost
    return losses.clip(0, 1)


def _mask_loss(ours: MaskLogits, row: int, theirs: MaskLogits, other: int) -> float:
    """With our logits as the truth's odds, a pixel that changes sides costs as much as we were sure of it."""
    windows = np.array([ours.windows[row], theirs.windows[other]])
    start, end = windows[:, :2].max(axis=0), windows[:, 2:].min(axis=0)
    if (end <= start).any():
        return 0.0
    first, second = (
        logits[start[1] - top : end[1] - top, start[0] - left : end[0] - left]
        for logits, (left, top, _, _) in zip((ours.logits[row], theirs.logits[other]), windows, strict=True)
    )
    sureness = np.tanh(first / 2)
    return float(np.abs(sureness[(first > 0) != (second > 0)]).sum() / max((1 + sureness).sum() / 2, 1))
