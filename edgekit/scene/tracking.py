"""Following objects from frame to frame, through Norfair."""

import numbers

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.scene.arguments import extra, positive
from edgekit.tasks.detection import nms
from edgekit.tasks.detection.detections import Detections

UNCONFIRMED = -1


class Tracker:
    """One for each camera. An object gets its id in its `confirm`th frame, and keeps it `patience` frames unseen."""

    def __init__(self, confirm: int = 3, patience: int = 30, iou: float = 0.1) -> None:
        """`iou` is the least overlap between a box and where its track was expected."""
        if not all(isinstance(count, numbers.Integral) for count in (confirm, patience)) or not 0 < confirm <= patience:
            raise InputError(
                f"confirm is {confirm!r} and patience {patience!r}. Pass frames, 1 <= confirm <= patience."
            )
        if positive("iou", iou) >= 1:
            raise InputError(f"iou is {iou}. Pass a number between 0 and 1.")
        self._norfair = extra("norfair")
        self._tracker = self._norfair.Tracker(
            "iou", 1 - iou, hit_counter_max=patience, initialization_delay=confirm - 1, past_detections_length=0
        )
        # Norfair's own IoU logs a warning in every frame once a leaving object's predicted box has shrunk to nothing.
        self._tracker.distance_function = self._norfair.distances.VectorizedDistance(
            lambda seen, expected: 1 - nms.iou(seen[:, None], expected)
        )

    def update(self, found: Detections) -> NDArray[np.int64]:
        """Each detection's track id, from 1, or -1 until it is confirmed. Call it for every frame, empty ones too."""
        frame = object()  # tells this frame's detections from the older ones that unseen tracks hold
        rows = enumerate(zip(found.xyxy.astype(float).reshape(-1, 2, 2), found.class_id.tolist(), strict=True))
        seen = [self._norfair.Detection(box, data=(frame, row), label=class_id) for row, (box, class_id) in rows]
        ids = np.full(len(found), UNCONFIRMED, np.int64)
        for track in self._tracker.update(seen):
            last_frame, row = track.last_detection.data
            if last_frame is frame:
                ids[row] = track.id
        return ids
