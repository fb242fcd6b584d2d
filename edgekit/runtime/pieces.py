"""The mask, keypoints or oriented box of an object that no tile saw whole."""

from collections import defaultdict

import cv2
import numpy as np

from edgekit.tasks.detection.decode import Indices
from edgekit.tasks.detection.detections import Detections


def join_shapes(merged: Detections, found: Detections, owner: Indices, objects: Indices) -> None:
    """`merged` holds the rows `objects` of `found`. Where a row is a piece of one, `owner` says of which."""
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
