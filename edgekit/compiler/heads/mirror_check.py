"""Choosing among heads that the graph cannot verify: correct boxes follow their objects in a mirrored frame."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import Head, ModelSpec, Origin
from edgekit.compiler.heads.family import HeadCandidate
from edgekit.compiler.network import Samples
from edgekit.compiler.preprocessing.recipe_search import CONFIDENT, MIRRORED, CandidateRunner
from edgekit.errors import ModelError, option
from edgekit.progress import Progress
from edgekit.tasks.detection.decode import decode
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou, suppress
from edgekit.tasks.task import CallOptions

_STAGE = "Checking the boxes"
_MOST_FRAMES = 24
_ENOUGH_BOXES, _FEWEST_BOXES = 40, 10
# The least median IoUs. Trained detectors reach about 0.9 on both; wrongly decoded boxes stay under 0.55 and 0.8.
_MIRRORED_IOU, _ANCHORS_IOU = 0.65, 0.82
_CLEAR_LEAD = 0.03  # of median IoU, that another candidate needs over the first
_SAME_OBJECT_IOU = 0.3


class HeadChoice(NamedTuple):
    """The chosen candidate, with the origins of its settings and notes on what is assumed."""

    position: int  # among the candidates
    origins: dict[str, Origin]
    notes: list[str]


def choose_head(
    candidates: list[HeadCandidate], runner: CandidateRunner, spec: ModelSpec, samples: Samples, progress: Progress
) -> HeadChoice:
    """Choose the candidate that fits the frames best, or the first if they show too little. Refuse one that misfits."""
    if not candidates:
        return HeadChoice(0, {"boxes": "given"}, [])
    usual = candidates[0]
    # Corners that a graph decodes in a way of its own may be in other units than the input's pixels.
    if usual.boxes == "given" or (usual.boxes == "read" and usual.head.coding != "xyxy"):
        return _choice(candidates, 0, usual.boxes)
    mirrored, among_anchors = _measure([candidate.head for candidate in candidates], runner, spec, samples, progress)
    if max(map(len, mirrored)) < _FEWEST_BOXES:
        return _choice(candidates, 0, usual.boxes)
    medians = [np.median(values) if len(values) >= _FEWEST_BOXES else 0 for values in mirrored]
    best = int(np.argmax([median + _CLEAR_LEAD * (at == 0) for at, median in enumerate(medians)]))
    if medians[best] < _MIRRORED_IOU:
        raise ModelError(
            f"The outputs look like a {candidates[best].head.family} head, but its boxes do not follow their objects"
            f" when a frame is mirrored (median IoU {medians[best]:.2f}), so they are coded in another way."
            f" Export the model with its box decoding, or describe the head in a {option('recipe')} file"
            " (see docs/models.md)."
        )
    agreement = among_anchors[best]
    if candidates[best].assumed_anchors and len(agreement) >= _FEWEST_BOXES and np.median(agreement) < _ANCHORS_IOU:
        raise ModelError(
            "The model's anchors are not in the file, and the standard ones do not fit it: its boxes for one object"
            f" disagree (median IoU {np.median(agreement):.2f}). List the `anchors` that it was trained with in a TOML"
            f" file and pass it with {option('recipe')}, or export the model with its box decoding."
        )
    return _choice(candidates, best, "measured")


def _choice(candidates: list[HeadCandidate], position: int, boxes: Origin) -> HeadChoice:
    candidate, notes = candidates[position], []
    origins = {"boxes": boxes}
    if candidate.head.coding == "yolov5":
        origins["anchors"] = "assumed" if candidate.assumed_anchors else boxes
    if candidate.assumed_anchors:
        notes.append(
            f"The anchors are not in the file, so {candidate.assumed_anchors}'s standard ones are assumed."
            " If training changed them, every box is the wrong size:"
            f" list them as `anchors` in a {option('recipe')} file."
        )
    elif boxes == "assumed":
        notes.append(
            f"The graph does not show how its boxes are coded, so the usual {candidate.head.family} coding is assumed."
            f" {option('calib')} frames in which the model finds objects would check it."
        )
    if candidate.drops_outputs:
        kept = f"boxes and {extras}" if (extras := candidate.head.extras) and extras.kind != "angle" else "boxes"
        notes.append(
            f"The model also predicts values in a format that edgekit does not know. Only its {kept} are returned."
        )
    return HeadChoice(position, origins, notes)


def _measure(
    heads: list[Head], runner: CandidateRunner, spec: ModelSpec, samples: Samples, progress: Progress
) -> tuple[list[list[float]], list[list[float]]]:
    """Return each head's IoUs between a box and its mirror image, and between the boxes predicted for one object."""
    mirrored: list[list[float]] = [[] for _ in heads]
    among_anchors: list[list[float]] = [[] for _ in heads]
    total = min(len(samples), _MOST_FRAMES)
    for done, images in enumerate(islice(samples, total)):
        progress(_STAGE, done, total)
        plain, flipped = (runner.run(seen, spec) for seen in (images, MIRRORED.apply(images)))
        for at, head in enumerate(heads):
            with_head = spec.with_head(head, ("",) * head.classes)
            found, in_mirror = (runner.decode(outputs, with_head, images) for outputs in (plain, flipped))
            mirrored[at] += _mirrored_ious(found[found.confidence > CONFIDENT], in_mirror)
            among_anchors[at] += _agreement(plain, head) if head.coding == "yolov5" else []
        if min(map(len, mirrored)) >= _ENOUGH_BOXES:
            break
    if total:
        progress(_STAGE, total, total)
    return mirrored, among_anchors


def _mirrored_ious(found: Detections, in_mirror: Detections) -> list[float]:
    """Return each box's IoU with its counterpart in the mirrored frame.

    A mirrored letter or arrow is another class or none, which says nothing about its box. So a box without a
    counterpart counts as 0 only where the mirrored frame has as many of its class, and nothing at all in its place.
    """
    ious = MIRRORED.ious(found, in_mirror).max(axis=1, initial=0)
    sure = in_mirror.class_id[in_mirror.confidence > CONFIDENT]
    as_many = (found.class_id[:, None] == found.class_id).sum(axis=1) == (found.class_id[:, None] == sure).sum(axis=1)
    empty = ~iou(MIRRORED.move_boxes(found.xyxy)[:, None], in_mirror.xyxy[None]).any(axis=1)
    return [float(value) for value in ious[(ious > 0) | (as_many & empty)]]


def _agreement(outputs: Tensors, head: Head) -> list[float]:
    """Return, for each object, the mean IoU of its best box with the others that were predicted for it."""
    found, means = decode(outputs, head, CallOptions(conf=CONFIDENT)), []
    for best in suppress(found, _SAME_OBJECT_IOU, _ENOUGH_BOXES):
        ious = np.delete(iou(found.xyxy[best], found.xyxy) * (found.class_id == found.class_id[best]), best)
        if (ious > _SAME_OBJECT_IOU).any():
            means.append(float(ious[ious > _SAME_OBJECT_IOU].mean()))
    return means
