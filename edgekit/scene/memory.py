"""A map of where objects have been, which raises confidence there and lowers it elsewhere."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.runtime.detector import Detector
from edgekit.scene.arguments import Array, positive, shaped
from edgekit.scene.ground import Ground, Pose
from edgekit.tasks.detection.decode import Candidates
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import suppress

MAX_CELLS_A_SIDE = 2048
_KNEE = 0.9  # above this, raised confidences are squeezed so that they keep their order and stay within 1
_FORGOTTEN = 1e-6  # less is dropped: left to fade, it would end as slow subnormal numbers


class MemoryMap:
    """The method of Quan et al., "Robust Single-Cam Surround View Object Detection and Localization Using Memory Maps".

    A square of `size` around the platform, in cells of `cell`, both in the ground's unit. It keeps the world's axes and
    scrolls by whole cells. `half_life` is in frames, and None never forgets. With `class_ids`, other classes neither
    mark the map nor are changed by it. One map serves one camera, in one thread.
    """

    def __init__(
        self,
        ground: Ground,
        cell: float = 1.0,
        size: float = 100.0,
        boost: float = 2.0,
        half_life: float | None = 15.0,
        class_ids: Iterable[int] | None = None,
    ) -> None:
        self._ground, self._cell, self._boost = ground, positive("cell", cell), positive("boost", boost)
        if boost < 1:
            raise InputError(f"boost is {boost}, which would favour empty places. Pass a number of at least 1.")
        side = positive("size", size) / cell
        if not 8 <= side <= MAX_CELLS_A_SIDE:
            raise InputError(f"The map has {side:g} cells a side. Choose size and cell for 8 to {MAX_CELLS_A_SIDE}.")
        self._side = round(side)
        self._kept = 1.0 if half_life is None else 0.5 ** (1 / positive("half_life", half_life))
        self._class_ids = None if class_ids is None else shaped("class_ids", list(class_ids), None).astype(np.int64)
        self._evidence = np.zeros((self._side, self._side))  # summed confidence, by y and x
        self._corner = (-(self._side // 2),) * 2  # the world's cell at index (0, 0), as x and y

    @property
    def values(self) -> Array:
        """The map by y and x, shifted to a mean of 0.5. Confidence is raised where it is above that."""
        return self._evidence - self._evidence.mean() + 0.5

    @property
    def corner(self) -> Array:
        """Where `values[0, 0]` starts in the world."""
        return np.array(self._corner) * self._cell

    def detect(self, detector: Detector, frame: Any, pose: Pose | None = None, color: str = "bgr") -> Detections:
        """What `detector(frame)` does, with the map's say before the threshold and NMS."""
        options = detector.options
        found = self.update(detector.candidates(frame, color, options.conf / self._boost), pose)
        found = found[found.confidence > options.conf]
        candidates = Candidates(found.xyxy, found.confidence, found.class_id)
        survivors = suppress(candidates, options.iou, options.max_det + 1, found.xyxyxyxy)
        found = found[survivors[: options.max_det]]
        return replace(found, truncated=found.truncated or len(survivors) > len(found))

    def update(self, candidates: Detections, pose: Pose | None = None) -> Detections:
        """One frame's candidates, in their order, with adjusted confidences. Then the map takes in the original ones.

        `pose` is the platform's in the world, and a fixed camera needs none. What is off the map is left as it is.
        """
        places = self._ground.positions(candidates)
        if pose is not None:
            pose = Pose(*shaped("pose", pose, 3).tolist())
            places = pose.to_outer(places)
            self._follow(pose)
        column, row = np.floor(places / self._cell).T - np.array(self._corner, float)[:, None]
        mapped = (np.minimum(column, row) >= 0) & (np.maximum(column, row) < self._side)
        if self._class_ids is not None:
            mapped &= np.isin(candidates.class_id, self._class_ids)
        cells, scores = (row * self._side + column)[mapped].astype(np.intp), candidates.confidence[mapped]

        confidence = candidates.confidence.copy()
        if mean := self._evidence.mean():  # an empty map knows nothing either way
            raised = np.interp(scores, (0, _KNEE / self._boost, 1), (0, _KNEE, 1))
            confidence[mapped] = np.where(self._evidence.take(cells) >= mean, raised, scores / self._boost)
        self._remember(cells, scores)
        return replace(candidates, confidence=confidence)

    def _remember(self, cells: NDArray[np.intp], scores: NDArray[np.float32]) -> None:
        self._evidence *= self._kept
        if len(cells):
            seen = np.bincount(cells, scores, self._evidence.size).reshape(self._evidence.shape)
            self._evidence += cv2.boxFilter(seen, -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT)
        self._evidence *= self._evidence > _FORGOTTEN

    def _follow(self, pose: Pose) -> None:
        x, y = (math.floor(place / self._cell) - self._side // 2 for place in pose[:2])
        if (x, y) != self._corner:
            old_columns, new_columns = self._shared(x - self._corner[0])
            old_rows, new_rows = self._shared(y - self._corner[1])
            moved = np.zeros_like(self._evidence)
            moved[new_rows, new_columns] = self._evidence[old_rows, old_columns]
            self._evidence, self._corner = moved, (x, y)

    def _shared(self, step: int) -> tuple[slice, slice]:
        """The cells that stay on the map when it moves along one axis, as it was and as it will be."""
        count = max(self._side - abs(step), 0)
        first, last = slice(0, count), slice(self._side - count, self._side)
        return (last, first) if step > 0 else (first, last)
