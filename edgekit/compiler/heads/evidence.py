"""Judging readings that the graph cannot prove: boxes that are read rightly follow their objects into a mirror."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import Head, ModelSpec, Origin
from edgekit.compiler.heads.reading import HeadCandidate
from edgekit.compiler.network import Samples
from edgekit.compiler.preprocessing.trials import CONFIDENT, MIRRORED, CandidateRunner, overlaps
from edgekit.errors import ModelError
from edgekit.progress import Progress
from edgekit.tasks.detection.decode import decode
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou, suppress
from edgekit.tasks.task import CallOptions

_STAGE = "Checking the boxes"
_MOST_FRAMES = 24
_ENOUGH_BOXES, _FEWEST_BOXES = 40, 10
# Median IoUs. Trained detectors reach about 0.9 on both; misread boxes stay under 0.55 and 0.8.
_MIRRORED_IOU, _ANCHORS_IOU = 0.65, 0.82
_CLEAR_LEAD = 0.03
_SAME_OBJECT = 0.3


class Choice(NamedTuple):
    position: int  # among the readings
    origins: dict[str, Origin]
    notes: list[str]


def choose_reading(
    readings: list[HeadCandidate], trials: CandidateRunner, spec: ModelSpec, samples: Samples, progress: Progress
) -> Choice:
    """The first reading is the usual one, which stands where the frames show too little."""
    if not readings:
        return Choice(0, {"boxes": "given"}, [])
    usual = readings[0]
    # Corners that a graph decodes in a way of its own may be in other units than the input's pixels.
    if usual.boxes == "given" or (usual.boxes == "read" and usual.head.coding != "xyxy"):
        return _choice(readings, 0, usual.boxes)
    mirrored, among_anchors = _measure([reading.head for reading in readings], trials, spec, samples, progress)
    if max(map(len, mirrored)) < _FEWEST_BOXES:
        return _choice(readings, 0, usual.boxes)
    medians = [np.median(values) if len(values) >= _FEWEST_BOXES else 0 for values in mirrored]
    best = int(np.argmax([median + _CLEAR_LEAD * (at == 0) for at, median in enumerate(medians)]))
    if medians[best] < _MIRRORED_IOU:
        raise ModelError(
            f"The outputs look like a {readings[best].head.family} head, but its boxes do not follow their objects"
            f" when a frame is mirrored (median IoU {medians[best]:.2f}), so they are coded in another way."
            " Export the model with its box decoding, or describe the head in a --recipe file (see docs/models.md)."
        )
    agreement = among_anchors[best]
    if readings[best].assumed_anchors and len(agreement) >= _FEWEST_BOXES and np.median(agreement) < _ANCHORS_IOU:
        raise ModelError(
            "The model's anchors are not in the file, and the standard ones do not fit it: its boxes for one object"
            f" disagree (median IoU {np.median(agreement):.2f}). List the `anchors` that it was trained with in a TOML"
            " file and pass it with --recipe, or export the model with its box decoding."
        )
    return _choice(readings, best, "measured")


def _choice(readings: list[HeadCandidate], position: int, boxes: Origin) -> Choice:
    reading, notes = readings[position], []
    origins = {"boxes": boxes}
    if reading.head.coding == "yolov5":
        origins["anchors"] = "assumed" if reading.assumed_anchors else boxes
    if reading.assumed_anchors:
        notes.append(
            f"The anchors are not in the file, so {reading.assumed_anchors}'s standard ones are assumed."
            " If training changed them, every box is the wrong size: list them as `anchors` in a --recipe file."
        )
    elif boxes == "assumed":
        notes.append(
            f"The graph does not show how its boxes are coded, so the usual {reading.head.family} form is assumed."
            " --calib frames in which the model finds objects would check it."
        )
    if reading.leaves_out:
        kept = f"boxes and {extras}" if (extras := reading.head.extras) and extras.kind != "angle" else "boxes"
        notes.append(
            f"The model also predicts values in a form that edgekit does not know. Only its {kept} are returned."
        )
    return Choice(position, origins, notes)


def _measure(
    heads: list[Head], trials: CandidateRunner, spec: ModelSpec, samples: Samples, progress: Progress
) -> tuple[list[list[float]], list[list[float]]]:
    """For each head, the IoUs of its boxes with their mirrored selves, and with other cells' boxes of one object."""
    mirrored: list[list[float]] = [[] for _ in heads]
    among_anchors: list[list[float]] = [[] for _ in heads]
    total = min(len(samples), _MOST_FRAMES)
    for done, images in enumerate(islice(samples, total)):
        progress(_STAGE, done, total)
        plain, flipped = (trials.run(seen, spec.recipes) for seen in (images, [*map(MIRRORED.of, images)]))
        for at, head in enumerate(heads):
            trial = spec.with_head(head, ("",) * head.classes)
            found, in_mirror = (trials.found(outputs, trial, images) for outputs in (plain, flipped))
            mirrored[at] += _mirrored_ious(found[found.confidence > CONFIDENT], in_mirror)
            among_anchors[at] += _agreement(plain, head) if head.coding == "yolov5" else []
        if min(map(len, mirrored)) >= _ENOUGH_BOXES:
            break
    if total:
        progress(_STAGE, total, total)
    return mirrored, among_anchors


def _mirrored_ious(found: Detections, in_mirror: Detections) -> list[float]:
    """A mirrored letter or arrow is another class or none, which says nothing about its box.

    A box counts as 0 only where the mirror shows as many of its class, and nothing at all in its place.
    """
    ious = overlaps(found, in_mirror, MIRRORED).max(axis=1, initial=0)
    sure = in_mirror.class_id[in_mirror.confidence > CONFIDENT]
    as_many = (found.class_id[:, None] == found.class_id).sum(axis=1) == (found.class_id[:, None] == sure).sum(axis=1)
    empty = ~iou(MIRRORED.moves(found.xyxy)[:, None], in_mirror.xyxy[None]).any(axis=1)
    return [float(value) for value in ious[(ious > 0) | (as_many & empty)]]


def _agreement(outputs: Tensors, head: Head) -> list[float]:
    """For each object, the mean IoU of its best box with the others that were predicted for it."""
    found, means = decode(outputs, head, CallOptions(conf=CONFIDENT)), []
    for best in suppress(found, _SAME_OBJECT, _ENOUGH_BOXES):
        ious = np.delete(iou(found.xyxy[best], found.xyxy) * (found.class_id == found.class_id[best]), best)
        if (ious > _SAME_OBJECT).any():
            means.append(float(ious[ious > _SAME_OBJECT].mean()))
    return means
