"""What the right answers are."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

OVERHANG = 0.05  # labelling tools let a box leave the image by about this share


@dataclass(frozen=True, eq=False)
class Labels:
    """One image's objects, as parallel arrays."""

    xyxy: NDArray[np.float64]
    class_id: NDArray[np.int64]
    crowd: NDArray[np.bool_]  # a region whose detections count as neither right nor wrong
    area: NDArray[np.float64]  # decides between small, medium and large
    masks: NDArray[Any] | None = None  # objects: each a COCO segmentation, which may still be raw JSON
    keypoints: NDArray[Any] | None = None  # (N, K, 3), or objects of raw JSON
    confidence: NDArray[Any] | None = None  # where these are a model's answers
    frame_size: tuple[int, int] = (0, 0)  # the width and height of a model's masks

    def counted(self, kind: str) -> NDArray[np.bool_]:
        """Which objects a model must find, in the COCO evaluation of this kind."""
        if kind == "keypoints" and self.keypoints is not None:
            return ~self.crowd & (self.keypoints[..., 2] > 0).any(axis=1)
        return ~self.crowd

    def __getitem__(self, rows: Any) -> "Labels":
        return replace(self, **{name: part[rows] for name, part in vars(self).items() if isinstance(part, np.ndarray)})

    @classmethod
    def of(cls, xyxy: ArrayLike, class_id: ArrayLike) -> "Labels":
        """Plain boxes: no crowds, and each has its own area."""
        boxes = np.asarray(xyxy, np.float64).reshape(-1, 4)
        area = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return cls(boxes, np.asarray(class_id, np.int64), np.zeros(len(boxes), bool), area)


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    size: tuple[int, int]  # the width and height that the labels refer to; (0, 0) where they do not say
    labels: Labels


@dataclass(frozen=True)
class Dataset:
    images: list[LabelledImage]
    names: dict[int, str] | None  # by the labels' class id; None: those are the model's own ids
    names_file: Path | None = None
    images_left_out: int = 0  # that have labels, and are not among `images`

    @property
    def classes(self) -> list[int]:
        """The ids of the classes that have an object, in order."""
        return sorted({i for image in self.images for i in image.labels.class_id[~image.labels.crowd].tolist()})

    @property
    def crowd_only_classes(self) -> list[int]:
        """The ids of the classes that are labelled, but have no object that a model could find or miss."""
        return sorted({i for image in self.images for i in image.labels.class_id.tolist()} - set(self.classes))

    @property
    def most_objects(self) -> int:
        """In one image."""
        return max((int((~image.labels.crowd).sum()) for image in self.images), default=0)
