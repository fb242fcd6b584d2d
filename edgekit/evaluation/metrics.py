"""Mean average precision of boxes, masks and keypoints, by the COCO protocol."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.evaluation.labels import Labels
from edgekit.evaluation.shapes import encoded, keypoint_labels, mask_labels
from edgekit.tasks.detection.detections import Detections

log = logging.getLogger("edgekit")

_IOU_50, _IOU_75 = 0, 5
_VISIBLE = 0.5
_POSES_AN_IMAGE = 20  # COCO's limit, which holds unless an image has more


@dataclass(frozen=True)
class ClassScores:
    map50_95: float
    map50: float
    objects: int


@dataclass(frozen=True)
class Scores:
    """From 0 to 1. A size band is None, and a class is absent, where the labels have no such object."""

    map50_95: float
    map50: float
    map75: float
    small: float | None
    medium: float | None
    large: float | None
    per_class: dict[int, ClassScores]
    # The figures above are the boxes'. These are None unless both the model and the labels have such a thing.
    masks: "Scores | None" = None
    keypoints: "Scores | None" = None
    images_cut: int = 0  # in which a limit on detections may have cost true ones


def answers(found: Labels | Detections) -> Labels:
    """Detections as they are scored, in which form masks take little memory."""
    if isinstance(found, Labels):
        return found
    boxes = replace(Labels.of(found.xyxy, found.class_id), keypoints=found.keypoints, confidence=found.confidence)
    if (masks := found.compact_mask) is None:
        return boxes
    size = masks.width, masks.height
    runs = np.fromiter((encoded(masks.run_lengths(row), *size) for row in range(len(masks))), object)
    return replace(boxes, masks=runs, frame_size=size)


def score(truth: Sequence[Labels | Detections], found: Sequence[Labels | Detections]) -> Scores:
    """Both have one entry an image, and the same class ids. Every box in `truth` counts, whatever its confidence."""
    labels, ours = [_as_truth(one) for one in truth], [answers(one) for one in found]
    scores = _score(labels, ours, "bbox")
    for name, kind, prepare in (("masks", "segm", mask_labels), ("keypoints", "keypoints", keypoint_labels)):
        if all(getattr(one, name) is not None for one in ours):
            try:
                prepared = prepare(labels, ours)
            except ValueError as error:
                log.warning("The model's %s are not scored: %s.", name, error)
            else:
                changes: dict[str, Any] = {name: _score(prepared, ours, kind)}
                scores = replace(scores, **changes)
    return scores


def _as_truth(truth: Labels | Detections) -> Labels:
    if isinstance(truth, Labels) or truth.keypoints is None:
        return answers(truth)
    return replace(answers(truth), keypoints=truth.keypoints * (truth.keypoints[..., 2:] > _VISIBLE))


def _score(labels: Sequence[Labels], found: Sequence[Labels], kind: str) -> Scores:
    objects = np.concatenate([np.empty(0, np.int64), *(one.class_id[one.counted(kind)] for one in labels)])
    classes, counts = np.unique(objects, return_counts=True)
    if not len(classes):
        raise InputError("The labels hold no object, so there is nothing to score. Use images that show some.")
    precision = _precision(labels, found, classes.tolist(), kind)
    overall = precision[..., 0]
    per_class = {
        int(class_id): ClassScores(float(table.mean()), float(table[_IOU_50].mean()), int(count))
        for class_id, count, table in zip(classes, counts, np.moveaxis(overall, 2, 0), strict=True)
    }
    small, medium, large = (
        float(band[band >= 0].mean()) if band.max() >= 0 else None for band in np.moveaxis(precision[..., 1:], 3, 0)
    )
    map50_95, map50, map75 = (float(table.mean()) for table in (overall, overall[_IOU_50], overall[_IOU_75]))
    return Scores(map50_95, map50, map75, small, medium, large, per_class)


def _precision(labels: Sequence[Labels], found: Sequence[Labels], classes: list[int], kind: str) -> NDArray[np.float64]:
    """By IoU threshold, recall, class and size band (all, small, medium, large); -1 where there is no label."""
    from faster_coco_eval import COCO, COCOeval_faster

    true_boxes: list[dict[str, Any]] = []
    found_boxes: list[dict[str, Any]] = []
    for image, (truth, ours) in enumerate(zip(labels, found, strict=True)):
        _append(true_boxes, image, truth, kind)
        _append(found_boxes, image, ours, kind)
    images = [{"id": image, "width": one.frame_size[0], "height": one.frame_size[1]} for image, one in enumerate(found)]
    shared = {"images": images, "categories": [{"id": i} for i in classes]}
    evaluator = COCOeval_faster(
        *(COCO({**shared, "annotations": boxes}) for boxes in (true_boxes, found_boxes)),
        iouType=kind,
        print_function=lambda *_: None,
    )
    settings = evaluator.params
    settings.maxDets = [max(1, *(len(one.xyxy) for one in found))]  # the detector has applied the limit
    if kind == "keypoints":
        if all(one.counted(kind).sum() <= _POSES_AN_IMAGE for one in labels):
            settings.maxDets = [_POSES_AN_IMAGE]
        settings.areaRng.insert(1, [0, settings.areaRng[1][0]])
        settings.areaRngLbl.insert(1, "small")
        if (points := len(true_boxes[0]["keypoints"]) // 3) != len(settings.kpt_oks_sigmas):
            settings.kpt_oks_sigmas = np.full(points, 1 / points)  # as Ultralytics does for other skeletons
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[..., -1]


def _append(annotations: list[dict[str, Any]], image: int, boxes: Labels, kind: str) -> None:
    first, confidence = len(annotations), np.ones(len(boxes.xyxy)) if boxes.confidence is None else boxes.confidence
    xywh = np.concatenate([boxes.xyxy[:, :2], boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]], axis=1)
    columns = (column.tolist() for column in (xywh, boxes.class_id, boxes.crowd.astype(int), boxes.area, confidence))
    annotations += [
        {"id": number, "image_id": image, "bbox": box, "category_id": own, "iscrowd": crowd, "area": area, "score": p}
        for number, (box, own, crowd, area, p) in enumerate(zip(*columns, strict=True), first + 1)
    ]
    for row, annotation in enumerate(annotations[first:]):
        if kind == "segm" and boxes.masks is not None:
            annotation["segmentation"] = boxes.masks[row]
        elif kind == "keypoints" and boxes.keypoints is not None:
            points = boxes.keypoints[row]
            annotation |= {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
