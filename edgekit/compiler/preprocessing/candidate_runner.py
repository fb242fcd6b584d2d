"""Running one graph under candidate recipes and heads, on frames and on augmented copies of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample, Tensors
from edgekit.bundle import ModelSpec
from edgekit.compiler.network import Network
from edgekit.errors import InferenceError
from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.task import CallOptions

CONFIDENT = 0.3
MOST_BOXES = 20

_OPTIONS = CallOptions(conf=0.1, max_det=MOST_BOXES)
_SHRINK = 0.8


class Augmentation(NamedTuple):
    """A change to a frame, and what it does to boxes in normalised coordinates."""

    change_image: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]
    move_boxes: Callable[[Floats], Floats]

    def apply(self, images: Sample) -> Sample:
        """Return a sample with each of its frames changed."""
        return [self.change_image(image) for image in images]

    def ious(self, plain: Detections, augmented: Detections) -> Floats:
        """Return the IoU of each plain detection, once moved, with each augmented one. It is 0 across classes."""
        same_class = plain.class_id[:, None] == augmented.class_id
        return iou(self.move_boxes(plain.xyxy)[:, None], augmented.xyxy[None]) * same_class


def _shrunk(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Shrink a frame towards its top right corner, so that x and y move differently."""
    height, width = image.shape[:2]
    matrix = np.array([[_SHRINK, 0, (1 - _SHRINK) * width], [0, _SHRINK, 0]])
    return np.asarray(cv2.warpAffine(image, matrix, (width, height), borderValue=(114, 114, 114)), np.uint8)


SHRUNK = Augmentation(_shrunk, lambda boxes: _SHRINK * boxes + np.array((1 - _SHRINK, 0) * 2, np.float32))
MIRRORED = Augmentation(
    lambda image: image[:, ::-1], lambda boxes: np.abs(boxes[:, [2, 1, 0, 3]] - np.array((1, 0) * 2, "f"))
)


class CandidateRunner:
    """Runs a detector as if it had another spec. All specs share the network's one session."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def run(self, images: Sample, spec: ModelSpec) -> Tensors:
        """Return one sample's outputs under the spec's recipes, without a batch axis."""
        feed = replace(self.network, spec=spec).feed([images])
        return {name: tensor[0] for name, tensor in self.network.run_feed(feed).items()}

    def decode(self, outputs: Tensors, spec: ModelSpec, images: Sample) -> Detections:
        """Return the best detections, in normalised coordinates. Outputs that overflowed give none."""
        height, width = images[0].shape[:2]
        try:
            found = postprocess(outputs, spec, _OPTIONS, (width, height), self.network.decode)
        except InferenceError:
            return Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64))
        return replace(found, xyxy=(found.xyxy / ((width, height) * 2)).astype(np.float32))
