"""How alike two detections' masks, keypoints or oriented boxes are, from 0 to 1."""

import numpy as np

from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.masks import Masks
from edgekit.tasks.detection.nms import rotated_iou

_KEYPOINT_SPREAD = 0.073  # COCO's typical k of 0.1, for an object that fills 53% of its box
_STRAY_PIXELS = 2


def similarity(ours: Detections, row: int, theirs: Detections, other: int) -> float:
    """1 for a model that has only upright boxes."""
    if ours.compact_mask is not None and theirs.compact_mask is not None:
        return _mask_iou(ours.compact_mask, row, theirs.compact_mask, other)
    if ours.keypoints is not None and theirs.keypoints is not None:
        return float(keypoint_similarity(ours.keypoints[row], theirs.keypoints[other], ours.xyxy[row]))
    if ours.xyxyxyxy is not None and theirs.xyxyxyxy is not None:
        first, second = ours.xyxyxyxy[row], theirs.xyxyxyxy[other]
        return 1.0 if np.abs(first - second).max() < 0.02 else float(rotated_iou(first, second))  # it may have no area
    return 1.0


def keypoint_similarity(first: Floats, second: Floats, xyxy: Floats) -> Floats:
    """COCO's OKS, with each point weighted by its visibility, less the mean squared change of visibility."""
    area = np.maximum(xyxy[..., 2:] - xyxy[..., :2], 1).prod(axis=-1, keepdims=True)
    near = np.exp(-np.square(first[..., :2] - second[..., :2]).sum(axis=-1) / (2 * _KEYPOINT_SPREAD**2 * area))
    weights = np.maximum(first[..., 2], second[..., 2]) + 1e-6
    return np.average(near, axis=-1, weights=weights) - np.square(first[..., 2] - second[..., 2]).mean(axis=-1)


def _mask_iou(ours: Masks, row: int, theirs: Masks, other: int) -> float:
    """Inside both boxes, which are compared by themselves."""
    boxes = np.array([ours.bounds(row), theirs.bounds(other)])
    shared = [*boxes[:, :2].max(axis=0).tolist(), *boxes[:, 2:].min(axis=0).tolist()]
    first, second = ours.crop(row, shared), theirs.crop(other, shared)
    differing = np.count_nonzero(first ^ second)
    return 1 - differing / np.count_nonzero(first | second) if differing > _STRAY_PIXELS else 1.0
