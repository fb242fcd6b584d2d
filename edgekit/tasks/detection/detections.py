"""What a detector returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.tasks.detection.indexing import LabelList, selected_rows
from edgekit.tasks.detection.masks import Masks

_COLUMNS = ("xyxy", "confidence", "class_id", "keypoints", "xyxyxyxy", "compact_mask", "centroid")


@dataclass(eq=False, slots=True)
class Detections:
    """Parallel arrays, best first. `found[found.confidence > 0.5]` and any other NumPy index select from them."""

    xyxy: NDArray[np.float32]  # (N, 4), in the frame's own pixels
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]
    names: tuple[str, ...] = field(default=(), repr=False)  # all the model's classes, by class id
    truncated: bool = False  # more objects were found than the limit lets through
    # Each of these is None unless the model predicts it.
    keypoints: NDArray[np.float32] | None = None  # (N, K, 3): x, y and how likely the point is to be visible
    xyxyxyxy: NDArray[np.float32] | None = None  # (N, 4, 2): oriented boxes' corners, of which xyxy are the bounds
    compact_mask: Masks | None = None
    centroid: NDArray[np.float32] | None = None  # (N, 2): x and y of the connected parts of a Segmenter's mask

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """(N, H, W), made when it is first read."""
        return None if self.compact_mask is None else self.compact_mask.array

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: Any) -> "Detections":
        rows = selected_rows(len(self), index)
        return replace(self, **{name: column[rows] for name in _COLUMNS if (column := getattr(self, name)) is not None})

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """The rows of one or more results of one model, in the order given."""
        joined: dict[str, Any] = {}
        for name in _COLUMNS:
            if columns := [column for part in parts if (column := getattr(part, name)) is not None]:
                joined[name] = Masks.concatenate(columns) if name == "compact_mask" else np.concatenate(columns)
                if len(joined[name]) != len(joined["xyxy"]):
                    raise InputError(f"Only some of these detections have {name}. Join results of one model.")
        return replace(parts[0], truncated=any(part.truncated for part in parts), **joined)

    def shifted(self, x: int, y: int) -> "Detections":
        """The same, in a larger frame in which this one's corner lies at (x, y)."""
        return replace(
            self,
            xyxy=self.xyxy + np.array((x, y, x, y), np.float32),
            keypoints=None if self.keypoints is None else self.keypoints + np.array((x, y, 0), np.float32),
            xyxyxyxy=None if self.xyxyxyxy is None else self.xyxyxyxy + np.array((x, y), np.float32),
            compact_mask=None if self.compact_mask is None else self.compact_mask.shifted(x, y),
            centroid=None if self.centroid is None else self.centroid + np.array((x, y), np.float32),
        )

    @property
    def labels(self) -> LabelList:
        """Each detection's class name. `found[found.labels == "car"]` gives the cars."""
        return LabelList([self.names[class_id] for class_id in self.class_id.tolist()])
