"""Running one graph under several recipes, on frames and on altered views of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from edgekit.backends.executor import Sample, Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import ModelSpec, Recipe
from edgekit.compiler.memory import open_session
from edgekit.errors import InferenceError
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou
from edgekit.tasks.detection.postprocess import DecodeFunction, postprocess
from edgekit.tasks.task import CallOptions

CONFIDENT = 0.3
MOST_BOXES = 20

_OPTIONS = CallOptions(conf=0.1, max_det=MOST_BOXES)
_SHRINK = 0.8


class Augmentation(NamedTuple):
    """A change to a frame, and what it does to boxes that are measured in shares of the frame."""

    of: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]
    moves: Callable[[Floats], Floats]


def _shrunk(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Towards the top right, so that x and y move differently."""
    height, width = image.shape[:2]
    matrix = np.array([[_SHRINK, 0, (1 - _SHRINK) * width], [0, _SHRINK, 0]])
    return np.asarray(cv2.warpAffine(image, matrix, (width, height), borderValue=(114, 114, 114)), np.uint8)


SHRUNK = Augmentation(_shrunk, lambda boxes: _SHRINK * boxes + np.array((1 - _SHRINK, 0) * 2, np.float32))
MIRRORED = Augmentation(
    lambda image: image[:, ::-1], lambda boxes: np.abs(boxes[:, [2, 1, 0, 3]] - np.array((1, 0) * 2, "f"))
)


def batch_of(images: Sample, recipes: Sequence[Recipe], batch: int | None) -> Tensors:
    return {name: tensor.repeat(batch or 1, axis=0) for name, tensor in feed_of(images, recipes).items()}


class CandidateRunner:
    def __init__(self, model: onnx.ModelProto, decode: DecodeFunction | None) -> None:
        self._model, self._decode = model, decode

    @cached_property
    def _session(self) -> Session:
        return open_session(self._model.SerializeToString())

    def run(self, images: Sample, recipes: Sequence[Recipe]) -> Tensors:
        """One sample's outputs, without a batch axis."""
        outputs = self._session.run(batch_of(images, recipes, self._session.fixed_batch))
        return {name: tensor[0] for name, tensor in outputs.items()}

    def found(self, outputs: Tensors, spec: ModelSpec, images: Sample) -> Detections:
        """The best detections, with boxes in shares of the frame. Values that overflow detect nothing."""
        height, width = images[0].shape[:2]
        try:
            found = postprocess(outputs, spec, _OPTIONS, (width, height), self._decode)
        except InferenceError:
            return Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64))
        return replace(found, xyxy=(found.xyxy / ((width, height) * 2)).astype(np.float32))

    def detect(self, images: Sample, spec: ModelSpec, view: Augmentation | None = None) -> Detections:
        seen = [view.of(image) for image in images] if view else images
        return self.found(self.run(seen, spec.recipes), spec, seen)


def overlaps(found: Detections, in_view: Detections, view: Augmentation) -> Floats:
    """The IoU of each detection, where the view has moved it, with each one of its class in the view."""
    same_class = found.class_id[:, None] == in_view.class_id
    return iou(view.moves(found.xyxy)[:, None], in_view.xyxy[None]) * same_class
