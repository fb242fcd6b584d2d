"""The comparator of dense maps.

Masks and class maps lose overlap: one less the soft IoU of the two networks' probabilities, averaged over the classes
that occur. Other maps are compared as raw tensors.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import Map, ModelSpec
from edgekit.compare.comparison import Budget, Check
from edgekit.compare.output_summary import Floats
from edgekit.compare.tensor_comparator import ArrayPairs, Deviation, TensorComparator, integer_deviation
from edgekit.tasks.dense.maps import MASK_THRESHOLD, components, peaks

_CLEAR = MASK_THRESHOLD + 0.05  # a weaker target comes and goes with any noise
_NEARBY = np.ones((5, 5), np.uint8)  # a target that moves by less than 3 pixels is the same one
_MAX_LOST, _MAX_NEW = 0.01, 0.05  # as shares of the targets


class MapComparator(TensorComparator):
    """Compares class maps and masks by their overlap, and masks also by their targets (connected components)."""

    def __init__(self, spec: ModelSpec, maps: Sequence[Map]) -> None:
        super().__init__(spec)
        self._maps = {one.output: one for one in maps if one.kind in ("mask", "classes")}

    def count_objects(self, digest: Tensors, budget: Budget) -> int:
        """Count the targets in all masks. A sample of a model with no mask counts as one."""
        masks = [digest[name] for name, one in self._maps.items() if one.kind == "mask"]
        return sum(len(components(plane)[1]) for mask in masks for plane in mask) if masks else 1

    def class_logits(self, outputs: Tensors) -> list[Floats]:
        """Return the channels of the first class map or mask."""
        first = list(self._maps.values())[:1]
        return [one.planes(outputs[one.output]).reshape(one.channels, -1).astype(np.float32) for one in first]

    def _thinned(self, name: str, tensor: NDArray[Any], step: int) -> NDArray[Any]:
        """Return a class map's or a mask's probabilities. Masks are kept whole."""
        if (one := self._maps.get(name)) is None:
            return super()._thinned(name, tensor, step)
        planes = one.planes(tensor).astype(np.float32)
        if one.kind == "mask":
            return (np.tanh(planes / 2) + 1) / 2 if one.logits else planes
        scores = planes.reshape(one.channels, -1)[:, ::step].copy()
        if one.logits:
            scores = np.exp(scores - scores.max(axis=0))
            scores /= scores.sum(axis=0)
        return scores

    def _deviation(self, name: str, pairs: ArrayPairs) -> Deviation:
        if name not in self._maps:
            return super()._deviation(name, pairs)
        return _mask_deviation(name, pairs) if self._maps[name].kind == "mask" else _class_deviation(pairs)


def _class_deviation(pairs: ArrayPairs) -> Deviation:
    winners = [(ours.argmax(axis=0), theirs.argmax(axis=0)) for ours, theirs in pairs]
    pixels = np.sum([np.bincount(ours, minlength=len(pairs[0][0])) for ours, _ in winners], axis=0)
    return _soft_iou_deviation(pairs, pixels, integer_deviation(winners).summary)


def _mask_deviation(name: str, pairs: ArrayPairs) -> Deviation:
    both = sum(int((np.minimum(*pair) > MASK_THRESHOLD).sum()) for pair in pairs)
    either = np.sum([(np.fmax(*pair) > MASK_THRESHOLD).sum(axis=(1, 2)) for pair in pairs], axis=0)
    summary = f"pixel IoU {both / either.sum():.4f}" if either.any() else "not checked: no pixel is in either mask"
    planes = [one for pair in pairs for one in zip(*pair, strict=True)]
    targets, lost = np.sum([_count_missed(ours, theirs) for ours, theirs in planes], axis=0).tolist()
    others, new = np.sum([_count_missed(theirs, ours) for ours, theirs in planes], axis=0).tolist()
    # These limits hold under any budget: a few pixels can be a whole target, and the overlap does not show their loss.
    max_lost, max_new = int(_MAX_LOST * targets), 1 + int(_MAX_NEW * others)
    checks = [
        Check(f"{name}: targets", lost <= max_lost, f"{lost} of {targets} lost", str(max_lost), targets),
        Check(f"{name}: false targets", new <= max_new, f"{new} of {others} new", str(max_new), others),
    ]
    return _soft_iou_deviation(pairs, either, summary)._replace(checks=checks)


def _soft_iou_deviation(pairs: ArrayPairs, pixels: NDArray[Any], summary: str) -> Deviation:
    """Average the lost soft IoU over the channels whose count of `pixels` is not zero."""
    apart, shared = np.zeros((2, len(pixels)))
    for pair in pairs:
        ours, theirs = (one.reshape(len(one), -1).astype(np.float64) for one in pair)
        apart += np.square(ours - theirs).sum(axis=1)
        shared += (ours * theirs).sum(axis=1)
    lost = (apart / np.maximum(apart + shared, 1))[pixels > 0]
    return Deviation("soft IoU lost", float(lost.mean()) if len(lost) else 0.0, summary, int(pixels.sum()))


def _count_missed(ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[int, int]:
    """Return how many clear targets our plane has, and near how many of them theirs has nothing."""
    labels, stats, _ = components(ours)
    clear = peaks(labels, len(stats), ours) > _CLEAR
    found = peaks(labels, len(stats), cv2.dilate(theirs, _NEARBY)) > MASK_THRESHOLD
    return int(clear.sum()), int((clear & ~found).sum())
