"""Batches: labelled frames, fitted to the network as the runtime fits them, then cropped and mirrored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgekit.bundle import Recipe
from edgekit.runtime.preprocess import feed_of

_LEAST_VISIBLE = 0.4  # the share of its box that must remain for a cropped object to count

Size = tuple[int, int]
"""Width and height."""


class Example(NamedTuple):
    images: Sequence[NDArray[np.uint8]]  # BGR or grey, one for each of the network's inputs
    xyxy: NDArray[np.float32]  # in the first image's pixels
    class_id: NDArray[np.int64]


class Batch(NamedTuple):
    images: Tensor  # (inputs, batch, 3, height, width)
    boxes: Tensor  # (batch, objects, 4)
    labels: Tensor  # (batch, objects, classes): one-hot, or all zero where no object is


def fitted(example: Example, recipes: Sequence[Recipe]) -> Example:
    """The example in network pixels. Its images become planes in the network's colour order, still as bytes."""
    feed = feed_of(example.images, recipes)
    height, width = example.images[0].shape[:2]
    place = recipes[0].place(width, height)
    xyxy = example.xyxy * ((place.width / width, place.height / height) * 2) + (place.left, place.top) * 2
    planes = [np.rint(feed[recipe.input][0] * 255).astype(np.uint8) for recipe in recipes]
    return Example(planes, xyxy.astype(np.float32), example.class_id)


def augmented_batch(rng: np.random.Generator, examples: Sequence[Example], crop: Size, classes: int) -> Batch:
    """A crop of each fitted example, mirrored half of the time, under a random gain."""
    most = max(1, *(len(example.xyxy) for example in examples))
    boxes, labels = np.zeros((len(examples), most, 4), np.float32), np.zeros((len(examples), most, classes), np.float32)
    crops, (width, height) = [], crop
    for row, (images, xyxy, class_id) in enumerate(examples):
        left, top = _crop_corner(rng, xyxy, np.array(images[0].shape[:0:-1]), crop)
        pixels = np.stack([image[:, top : top + height, left : left + width] for image in images])
        visible = (xyxy - (left, top) * 2).clip(0, crop * 2)
        kept = _area(visible) > _LEAST_VISIBLE * _area(xyxy)
        if rng.random() < 0.5:
            pixels, visible[:, ::2] = pixels[..., ::-1], width - visible[:, 2::-2]
        crops.append(pixels)
        boxes[row, : len(xyxy)], labels[row, np.flatnonzero(kept), class_id[kept]] = visible, 1
    gain = rng.uniform(0.85, 1.15, (len(examples), 1, 1, 1)).astype(np.float32) / 255
    return Batch(*map(torch.from_numpy, (np.stack(crops, axis=1) * gain, boxes, labels)))


def _crop_corner(rng: np.random.Generator, xyxy: NDArray[np.float32], side: NDArray[np.int64], crop: Size) -> list[int]:
    """Most crops hold an object, since empty ground teaches little."""
    target = rng.choice(xyxy).reshape(2, 2).mean(axis=0) if len(xyxy) and rng.random() < 0.85 else rng.random(2) * side
    return (target - rng.uniform(0.15, 0.85, 2) * crop).clip(0, side - crop).astype(int).tolist()


def _area(xyxy: NDArray[np.floating]) -> NDArray[np.floating]:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
