"""To and from supervision, for its annotators, its zones and the trackers that take its Detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgekit.errors import InputError
from edgekit.scene.arguments import extra, shaped
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.masks import Masks

_IN_DATA = ("keypoints", "xyxyxyxy")  # supervision reads oriented boxes under this name


def to_supervision(found: Detections, tracker_id: ArrayLike | None = None) -> Any:
    """A `supervision.Detections` of its own memory. Class names, keypoints and oriented boxes are in `data`."""
    data = {name: column.copy() for name in _IN_DATA if (column := getattr(found, name)) is not None}
    return extra("supervision").Detections(
        xyxy=found.xyxy.copy(),
        mask=None if found.compact_mask is None else found[:].mask,
        confidence=found.confidence.copy(),
        class_id=found.class_id.copy(),
        tracker_id=None if tracker_id is None else shaped("tracker_id", tracker_id, len(found)).astype(np.int64),
        data=data | ({"class_name": np.array(found.labels, str)} if found.names else {}),
        metadata={"truncated": True} if found.truncated else {},
    )


def from_supervision(detections: Any, names: Sequence[str]) -> Detections:
    """Its boxes, in their order, so that its other arrays still line up. `names` are the classes by id."""
    count = len(detections)
    if count and detections.class_id is None and len(names) != 1:
        raise InputError("These detections have no class_id. Set it, or pass a single name.")
    class_id = np.zeros(count, np.int64) if detections.class_id is None else np.array(detections.class_id, np.int64)
    if unknown := [index for index in class_id.tolist() if not 0 <= index < len(names)]:
        raise InputError(f"The class id {unknown[0]} has no name among {len(names)}. Pass all the model's names.")
    confidence = np.ones(count) if detections.confidence is None else detections.confidence
    return Detections(
        np.array(detections.xyxy, np.float32),
        np.array(confidence, np.float32),
        class_id,
        tuple(names),
        bool(detections.metadata.get("truncated")),
        compact_mask=None if detections.mask is None else Masks.of(np.asarray(detections.mask)),
        **{name: np.array(detections.data[name], np.float32) for name in _IN_DATA if name in detections.data},
    )
