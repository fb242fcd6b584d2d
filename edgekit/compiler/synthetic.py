"""Generated frames, for checking a network where the user's own are absent or private."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.bundle import ModelSpec, TensorInput

Integers = NDArray[np.int64]

_SIZES = ((640, 360), (360, 480))  # wide and tall, so that both kinds of padding occur
_SHAPES = 40


def generated_samples(inputs: int = 1, count: int = 2) -> list[Sample]:
    """The same every time, with a BGR frame for each of a network's inputs."""
    return [
        [generated_frame(case * inputs + index, *_SIZES[case % len(_SIZES)]) for index in range(inputs)]
        for case in range(count)
    ]


def generated_for(spec: ModelSpec) -> list[Sample]:
    return generated_tensors(spec.tensors) if spec.tensors else generated_samples(len(spec.recipes))


def generated_tensors(inputs: Sequence[TensorInput]) -> list[Sample]:
    """Two samples within each input's usual range. What has the shape of a picture gets one."""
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


def toned_like(generated: Sequence[Sample], real: Sequence[Sample]) -> list[Sample]:
    """The generated samples with the real ones' average colour and contrast, and nothing else of them."""
    tones = np.mean([[np.hstack(cv2.meanStdDev(frame)).T for frame in images] for images in real], axis=0)
    return [
        [
            ((frame - frame.mean((0, 1))) / (frame.std((0, 1)) + 1e-6) * std + mean).clip(0, 255).astype(np.uint8)
            for frame, (mean, std) in zip(images, tones, strict=True)
        ]
        for images in generated
    ]


def generated_frame(seed: int, width: int, height: int) -> NDArray[np.uint8]:
    """Shapes of all sizes under a texture. No two places look alike, so a network's scores do not tie."""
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
    """Many small shapes in pure colours, on which a wrong colour order, gain or position changes the most."""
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
    """Ellipses and rectangles in turn."""
    if index % 2:
        cv2.rectangle(frame, (centre - reach).tolist(), (centre + reach).tolist(), color.tolist(), cv2.FILLED)
    else:
        cv2.ellipse(frame, centre.tolist(), reach.tolist(), random.uniform(0, 180), 0, 360, color.tolist(), cv2.FILLED)
