"""Scoring a mask of small targets: IoU, nIoU, Pd and Fa, as STNet's paper defines them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.api.segmenter import Segmenter
from edgekit.bundle import Scaling
from edgekit.errors import InputError
from edgekit.media.images import find_images, image_size, read_image
from edgekit.progress import Progress, silent, tracked
from edgekit.tasks.dense.maps import components

MATCH_PIXELS = 3
MAX_TARGETS = 10_000  # labelled in one image

_SAME_SHAPE = 0.02
_BY_OWN_RANGE = Scaling(0, 100, percentiles=True)


class Counts(NamedTuple):
    """Of one image."""

    both: int
    either: int
    targets: int
    detected: int
    false_pixels: int
    pixels: int


@dataclass(frozen=True)
class TargetScores:
    iou: float  # of all images' pixels together
    niou: float  # the mean of each image's own
    pd: float  # the mean share of an image's targets that are found
    fa: float  # the mean share of an image's pixels that belong to false targets
    images: int
    targets: int
    detected: int


def count(truth: NDArray[np.bool_], found: NDArray[np.bool_]) -> Counts:
    """A target is found by the nearest unused part whose centroid is less than 3 pixels from its own."""
    (_, _, wanted), (_, stats, centroids) = components(truth), components(found)
    if len(wanted) > MAX_TARGETS:
        raise InputError(
            f"A mask has {len(wanted):,} targets, and the limit is {MAX_TARGETS:,}. Save it as a clean PNG."
        )
    false = np.ones(len(centroids), bool)
    for centroid in wanted if len(centroids) else ():
        distances = np.where(false, np.linalg.norm(centroids - centroid, axis=1), np.inf)
        if distances.min() < MATCH_PIXELS:
            false[distances.argmin()] = False
    both, either, detected = int((truth & found).sum()), int((truth | found).sum()), int((~false).sum())
    return Counts(both, either, len(wanted), detected, int(stats[false, cv2.CC_STAT_AREA].sum()), truth.size)


def score_targets(counts: Sequence[Counts]) -> TargetScores:
    """An image in which a ratio has nothing to count is left out of that ratio's mean."""
    both, either, targets, detected, false_pixels, pixels = np.array(counts).T
    if not targets.any():
        raise InputError("No mask shows a target, so there is nothing to score. Check the folder of masks.")
    return TargetScores(
        float(both.sum() / either.sum()),
        float(np.mean(both[either > 0] / either[either > 0])),
        float(np.mean(detected[targets > 0] / targets[targets > 0])),
        float(np.mean(false_pixels / pixels)),
        len(counts),
        int(targets.sum()),
        int(detected.sum()),
    )


def pair_masks(images: Path, masks: Path) -> tuple[list[tuple[Path, Path]], list[str]]:
    """Each image with the mask of the same name, and notes for the user."""
    by_name: dict[Path, Path] = {}
    for mask in find_images(masks):
        if (other := by_name.setdefault(mask.relative_to(masks).with_suffix(""), mask)) != mask:
            raise InputError(f"{other} and {mask} are masks for the same image. Remove one.")
    pairs, notes, labels = [], [], {mask.resolve() for mask in by_name.values()}
    for image in (image for image in find_images(images) if image.resolve() not in labels):
        if not (label := by_name.get(image.relative_to(images).with_suffix(""))):
            raise InputError(f"{image} has no mask of its name in {masks}. Give it one, all black if it has no target.")
        (width, height), (across, down) = image_size(image), image_size(label)
        if abs(width * down / (height * across) - 1) > _SAME_SHAPE:
            raise InputError(f"{image} is {width}x{height}, and its mask {across}x{down}. Save them at one size.")
        if (width, height) != (across, down):
            notes.append(f"{label} is {across}x{down}, so it is resized to its image's {width}x{height}.")
        pairs.append((image, label))
    if not pairs:
        raise InputError(f"{images} holds no images apart from masks. Check --images.")
    return pairs, notes


def evaluate_targets(
    segmenter: Segmenter, pairs: Sequence[tuple[Path, Path]], progress: Progress = silent
) -> TargetScores:
    spec = segmenter.bundle.manifest.spec
    if [one.channels for one in spec.maps if one.kind == "mask"] != [1] or len(spec.recipes) > 1:
        raise InputError("Only a model with one image input and one mask of one channel is scored on --masks.")
    counts = []
    for image, label in tracked(pairs, "Scoring masks", progress):
        found = segmenter(image).mask
        counts.append(count(_read_mask(label, *found.shape), found))
    return score_targets(counts)


def _read_mask(path: Path, height: int, width: int) -> NDArray[Any]:
    """A target is what is over half as bright as the brightest pixel, which suits 0 and 1 as well as 0 and 255."""
    levels = read_image(path, _BY_OWN_RANGE).max(axis=2)
    return np.asarray(cv2.resize(levels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)) > levels.max() // 2
