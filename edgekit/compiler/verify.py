"""Comparing a rewritten or retyped network with the one that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec
from edgekit.compare.output_summary import output_error
from edgekit.compiler.network import Network, Samples
from edgekit.errors import InferenceError, VerificationError
from edgekit.progress import Progress, silent, tracked
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.detection.similarity import similarity
from edgekit.tasks.task import CallOptions

THRESHOLD = 0.25

_EXACT_IOU, _EXACT_SCORE, _EXACT_ERROR = 0.99, 0.01, 0.001
_CLOSE_IOU, _CLOSE_SCORE = 0.5, 0.1
_SURE = 0.4
_MOST_DETECTIONS = 3000


@dataclass(frozen=True)
class Results:
    """What a network gives on some samples. The network is left unloaded."""

    network: Network
    outputs: Sequence[Tensors]
    found: Sequence[Detections]  # down to somewhat below the threshold, so that a borderline one has its match

    @classmethod
    def of(cls, network: Network, samples: Samples, progress: Progress = silent, stage: str = "") -> "Results":
        options = CallOptions(conf=THRESHOLD - _CLOSE_SCORE, max_det=_MOST_DETECTIONS)
        outputs, found = [], []
        for images in tracked(samples, stage, progress):
            outputs.append(network.run(images))
            if network.spec.task != "detect":
                if not all(np.isfinite(tensor).all() for tensor in outputs[-1].values()):
                    raise VerificationError("its outputs hold NaN or infinite values")
                continue
            height, width = images[0].shape[:2]
            try:
                found.append(postprocess(outputs[-1], network.spec, options, (width, height), network.decode))
            except InferenceError:
                raise VerificationError("its outputs hold NaN or infinite values") from None
        network.unload()
        return cls(network, outputs, found)


def count(found: Sequence[Detections]) -> int:
    """The detections above the threshold."""
    return sum(int((one.confidence > THRESHOLD).sum()) for one in found)


def check_same(reference: Results, candidate: Results) -> None:
    """What an exact rewrite must meet: the same raw outputs but for rounding, and the same detections."""
    check_same_outputs(reference.network.spec, reference.outputs, candidate.outputs)
    check_same_detections(reference.found, candidate.found)


def check_same_outputs(
    spec: ModelSpec, reference: Sequence[Tensors], candidate: Sequence[Tensors], allowed: float = _EXACT_ERROR
) -> float:
    """The error as a share of the outputs' spread, if it is allowed."""
    expected, shapes = ({name: tensor.shape for name, tensor in run[0].items()} for run in (reference, candidate))
    if shapes != expected:
        raise VerificationError(f"its outputs are {shapes}, and not {expected}")
    if not (error := output_error(spec, reference, candidate)) <= allowed:
        raise VerificationError(f"its outputs are off by {error:.2%} of their spread")
    return error


def check_same_detections(reference: Sequence[Detections], candidate: Sequence[Detections]) -> None:
    missed, judged = _unmatched(reference, candidate, _EXACT_IOU, _EXACT_SCORE, THRESHOLD + _EXACT_SCORE)
    if missed:
        raise VerificationError(f"{missed} of {judged} detections differ")


def check_close(
    reference: Sequence[Detections], candidate: Sequence[Detections], least_agreement: float
) -> float | None:
    """The share of both sides' detections that the other side has too, if it is enough. None if there are none."""
    missed, judged = _unmatched(reference, candidate, _CLOSE_IOU, _CLOSE_SCORE, THRESHOLD)
    # Among few detections, one that NMS settles the other way counts on both sides and is no evidence.
    if missed > max(2, (1 - least_agreement) * judged):
        raise VerificationError(f"{missed} of {judged} detections differ")
    return 1 - missed / judged if judged else None


def check_same_objects(reference: Results, candidate: Results) -> None:
    """For a change that moves scores: most of what either side is sure of, the other side finds too."""
    missed, judged = _unmatched(reference.found, candidate.found, _CLOSE_IOU, 1, _SURE)
    if missed > max(2, judged / 4):
        raise VerificationError(f"{missed} of {judged} clear detections differ")


def _unmatched(
    first: Sequence[Detections], second: Sequence[Detections], least_iou: float, score_gap: float, threshold: float
) -> tuple[int, int]:
    """How many detections above the threshold, on either side, have no partner of their own; and how many there are."""
    missed = judged = 0
    for ours, theirs in (*zip(first, second, strict=True), *zip(second, first, strict=True)):
        free = np.ones(len(theirs), bool)
        for index in np.flatnonzero(ours.confidence > threshold):
            # A box with next to no area overlaps nothing, not even its equal, so its corners are compared.
            coincide = np.abs(theirs.xyxy - ours.xyxy[index]).max(axis=1) < 2 * (1 - least_iou)
            overlap = np.where(coincide, 1, iou(ours.xyxy[index], theirs.xyxy))
            fits = free & (theirs.class_id == ours.class_id[index]) & (overlap >= least_iou)
            fits &= np.abs(theirs.confidence - ours.confidence[index]) <= score_gap
            fits[fits] = [similarity(ours, int(index), theirs, int(at)) >= least_iou for at in np.flatnonzero(fits)]
            judged += 1
            if fits.any():
                free[np.argmax(overlap * fits)] = False
            else:
                missed += 1
    return missed, judged
