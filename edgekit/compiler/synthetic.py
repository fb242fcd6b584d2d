"""Generated samples, for checking a network where the user's own are absent or private."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.bundle import ModelSpec, Recipe, TensorInput
from edgekit.compiler.network import Network, Samples
from edgekit.errors import InferenceError
from edgekit.progress import Progress, tracked
from edgekit.tasks.task import CallOptions

Integers = NDArray[np.int64]
Draw = Callable[[int, int, int], NDArray[np.uint8]]
"""From a seed, a width and a height to a BGR frame."""

_SIZES = ((640, 360), (360, 480))  # wide and tall, so that both kinds of padding occur
_SHAPES = 40

_SEARCHED_FRAMES = 3
_TARGET_SCORE = 0.7
_MAX_STEPS = 60
_PATIENCE, _MIN_GAIN = 20, 1.02  # a search ends when so many steps have not raised the score by this factor
_SHAPES_A_STEP = 3
_SYMMETRIC_SHARE = 0.7  # most objects look alike on their left and right
_BEST_BOX = CallOptions(conf=1e-6, max_det=1, suppress=False)


def images_of(spec: ModelSpec, sample: Sample) -> Sample:
    """Return a sample's images, without its tensors."""
    return [array for one, array in zip(spec.inputs, sample, strict=True) if isinstance(one, Recipe)]


def with_images(spec: ModelSpec, sample: Sample, images: Iterable[NDArray[Any]]) -> Sample:
    """Return a sample with its images replaced by these, and its tensors kept."""
    new = iter(images)
    return [next(new) if isinstance(one, Recipe) else array for one, array in zip(spec.inputs, sample, strict=True)]


def generated_for(spec: ModelSpec, sizes: Sequence[tuple[int, int]] = _SIZES, draw: Draw | None = None) -> list[Sample]:
    """Return one sample for each frame size, with an image or a tensor for each input. They are the same every time."""
    tensor_cases = generated_tensors([one for one in spec.inputs if isinstance(one, TensorInput)])
    draw, seeds = draw or generated_frame, itertools.count()
    samples: list[Sample] = []
    for size, tensors in zip(sizes, map(iter, itertools.cycle(tensor_cases)), strict=False):
        samples.append([draw(next(seeds), *size) if isinstance(one, Recipe) else next(tensors) for one in spec.inputs])
    return samples


def generated_samples(inputs: int = 1, count: int = 2) -> list[Sample]:
    """Return samples with a BGR frame for each of so many inputs, for a model that has no spec yet."""
    return [
        [generated_frame(case * inputs + index, *_SIZES[case % len(_SIZES)]) for index in range(inputs)]
        for case in range(count)
    ]


def generated_tensors(inputs: Sequence[TensorInput]) -> list[Sample]:
    """Return two samples within each input's usual range. A tensor with the shape of an image holds one."""
    random = np.random.default_rng(0)

    def tensor(one: TensorInput, case: int) -> NDArray[Any]:
        low, high = one.usual
        if np.dtype(one.dtype).kind != "f":
            return np.asarray(random.integers(int(low), int(high), one.shape, endpoint=True), one.dtype)
        shares = random.random(one.shape)
        if len(one.shape) == 3 and one.shape[0] in (1, 3):
            shares = generated_frame(case, one.shape[2], one.shape[1]).transpose(2, 0, 1)[: one.shape[0]] / 255
        return np.asarray(low + (high - low) * shares, one.dtype)

    return [[tensor(one, case) for one in inputs] for case in range(2)]


def match_colours(spec: ModelSpec, generated: Samples, real: Samples) -> list[Sample]:
    """Give generated samples' images the real ones' average colour and contrast, and nothing else of them."""
    stats = np.mean([[np.hstack(cv2.meanStdDev(frame)).T for frame in images_of(spec, one)] for one in real], axis=0)

    def matched(frame: NDArray[Any], mean_and_std: NDArray[Any]) -> NDArray[Any]:
        mean, std = mean_and_std
        return np.clip((frame - frame.mean((0, 1))) / (frame.std((0, 1)) + 1e-6) * std + mean, 0, 255).astype(np.uint8)

    return [with_images(spec, one, map(matched, images_of(spec, one), stats)) for one in generated]


class _ScoredSample(NamedTuple):
    sample: Sample
    score: float  # of the detector's best box
    xyxy: NDArray[np.float32]


def search_frames(network: Network, starts: Samples, progress: Progress) -> list[Sample]:
    """Return samples in which a detector finds objects, so that a self-test needs none of the user's frames.

    They are the best few of `starts`, each improved by hill climbing on its top score until that is high or stalls.
    """
    spec, random = network.spec, np.random.default_rng(0)
    best = sorted((_scored(network, sample) for sample in starts), key=lambda one: -one.score)[:_SEARCHED_FRAMES]
    for index in tracked(range(len(best)), "Generating test frames", progress):
        milestone, idle_steps = best[index].score, 0
        for _ in range(_MAX_STEPS):
            sample, score, xyxy = best[index]
            if score >= _TARGET_SCORE or idle_steps == _PATIENCE:
                break
            changed = _scored(network, with_images(spec, sample, _painted(images_of(spec, sample), xyxy, random)))
            if changed.score > score:
                best[index] = changed
            idle_steps += 1
            if changed.score > _MIN_GAIN * milestone:
                milestone, idle_steps = changed.score, 0
    return [one.sample for one in best]


def _scored(network: Network, sample: Sample) -> _ScoredSample:
    with suppress(InferenceError):  # raised for NaN
        if len(found := network.detect(sample, _BEST_BOX)):
            return _ScoredSample(sample, float(found.confidence[0]), found.xyxy[0])
    return _ScoredSample(sample, 0.0, np.array([0, 0, *images_of(network.spec, sample)[0].shape[1::-1]], np.float32))


def _painted(images: Sample, xyxy: NDArray[np.float32], random: np.random.Generator) -> Sample:
    """Return a copy with a few translucent ellipses around this box, at the same place in each input's frame."""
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


def generated_frame(seed: int, width: int, height: int) -> NDArray[np.uint8]:
    """Draw shapes of all sizes under a texture. No two places look alike, so a network's scores do not tie."""
    random = np.random.default_rng(seed)

    def noise(cells: int) -> NDArray[np.uint8]:
        coarse = random.integers(0, 256, (cells, cells, 3), np.uint8)
        return np.asarray(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC), np.uint8)

    frame = noise(4)
    for index in range(_SHAPES):
        centre = random.integers(0, (width, height))
        reach = (random.uniform(0.3, 1, 2) * min(width, height) / (3 + index / 2)).astype(int) + 1
        _draw_shape(frame, index, centre, reach, random.integers(0, 256, 3), random)
    return np.asarray(cv2.addWeighted(frame, 0.85, noise(96), 0.15, 0), np.uint8)


def saturated_frame(seed: int, width: int, height: int) -> NDArray[np.uint8]:
    """Draw many small shapes in pure colours, on which a wrong colour order, gain or position changes the most."""
    random, frame = np.random.default_rng(seed), generated_frame(seed, width, height)
    radii = np.geomspace(min(40, min(width, height) / 4), min(4, min(width, height) / 16), 8 + width * height // 1000)
    for index, radius in enumerate(radii):
        reach = (radius * random.uniform(0.4, 1, 2)).astype(int) + 1
        _draw_shape(frame, index, random.integers(0, (width, height)), reach, 255 * random.integers(0, 2, 3), random)
    return frame


def _draw_shape(
    frame: NDArray[np.uint8],
    index: int,
    centre: Integers,
    reach: Integers,
    color: Integers,
    random: np.random.Generator,
) -> None:
    """Draw an ellipse or a rectangle, in turn."""
    if index % 2:
        cv2.rectangle(frame, (centre - reach).tolist(), (centre + reach).tolist(), color.tolist(), cv2.FILLED)
    else:
        cv2.ellipse(frame, centre.tolist(), reach.tolist(), random.uniform(0, 180), 0, 360, color.tolist(), cv2.FILLED)
