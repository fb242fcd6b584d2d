"""Searching generated frames until a detector finds objects in them, so that a self-test needs none of the user's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.compiler.network import Network
from edgekit.errors import InferenceError
from edgekit.progress import Progress, tracked
from edgekit.tasks.task import CallOptions

_FRAMES = 3
_TARGET_SCORE = 0.7
_MOST_STEPS = 60
_PATIENCE, _GAIN = 20, 1.02  # a frame is left when so many steps did not raise its score by this factor
_SHAPES_A_STEP = 3
_SYMMETRIC_SHARE = 0.7  # most objects look alike on their left and right
_BEST_BOX = CallOptions(conf=1e-6, max_det=1, suppress=False)


class _Scored(NamedTuple):
    images: Sample
    score: float
    xyxy: NDArray[np.float32]


def search_frames(network: Network, starts: Sequence[Sample], progress: Progress) -> list[Sample]:
    """The best few of `starts`, each improved by hill climbing on its top score until that is high or stays put."""
    random = np.random.default_rng(0)
    best = sorted((_scored(network, images) for images in starts), key=lambda one: -one.score)[:_FRAMES]
    for index in tracked(range(len(best)), "Generating test frames", progress):
        milestone, idle_steps = best[index].score, 0
        for _ in range(_MOST_STEPS):
            if best[index].score >= _TARGET_SCORE or idle_steps == _PATIENCE:
                break
            changed = _scored(network, _painted(best[index].images, best[index].xyxy, random))
            if changed.score > best[index].score:
                best[index] = changed
            idle_steps += 1
            if changed.score > _GAIN * milestone:
                milestone, idle_steps = changed.score, 0
    return [one.images for one in best]


def _scored(network: Network, images: Sample) -> _Scored:
    with suppress(InferenceError):  # NaN
        if len(found := network.detect(images, _BEST_BOX)):
            return _Scored(images, float(found.confidence[0]), found.xyxy[0])
    return _Scored(images, 0.0, np.array([0, 0, *images[0].shape[1::-1]], np.float32))


def _painted(images: Sample, xyxy: NDArray[np.float32], random: np.random.Generator) -> Sample:
    """A copy with a few translucent ellipses around this box, at the same place in each input's frame."""
    centre, size = (xyxy[:2] + xyxy[2:]) / 2, np.maximum(xyxy[2:] - xyxy[:2], 8)
    frames = list(images)
    for _ in range(_SHAPES_A_STEP):
        offset, angle, opacity = random.normal(0, 0.25, 2) * size, random.uniform(0, 180), random.uniform(0.3, 1)
        axes = (size * np.exp(random.uniform(np.log(0.03), np.log(0.35), 2)) + 1).astype(int).tolist()
        color = random.normal(random.uniform(0, 255), 45, 3).clip(0, 255).tolist()
        sides = (1, -1) if random.random() < _SYMMETRIC_SHARE else (1,)
        for index, frame in enumerate(frames):
            layer = frame.copy()
            for side in sides:
                place = (centre + offset * (side, 1)).astype(int).tolist()
                cv2.ellipse(layer, place, axes, side * angle, 0, 360, color, cv2.FILLED, cv2.LINE_AA)
            frames[index] = cv2.addWeighted(layer, opacity, frame, 1 - opacity, 0)
    return frames
