"""Random heads with random outputs, and crowded scenes."""

from dataclasses import replace
from typing import get_args

import numpy as np

from edgekit.bundle import DetectionOutput, Head, Level, ModelSpec, Recipe, Span
from edgekit.bundle.head import BoxCoding


def spec_for(head, batch=1, width=64, height=48):
    return ModelSpec(
        (Recipe("image", width, height),), DetectionOutput(head, tuple(map(str, range(head.classes)))), batch=batch
    )


def random_head(rng, batch=1):
    """Any coding, activation and layout, with each level's spans at odd places in an output of its own."""
    coding = rng.choice(get_args(BoxCoding))
    activation = rng.choice(["sigmoid", "sigmoid", "softmax", "none"])
    classes, bins = int(rng.integers(1, 20)), int(rng.choice([1, 8, 17])) if coding == "ltrb" else 1
    has_objectness = rng.random() < 0.5
    y_first, size_apart = (bool(bins == 1 and rng.random() < 0.3) for _ in range(2))
    levels, outputs = [], {}
    for name in map(str, range(rng.integers(1, 4))):
        columns, rows, first_cell = (int(size) for size in rng.integers(1, 14, 3))
        last, scores_at = bool(rng.random() < 0.5), 4 * bins + 3
        step = int(rng.choice([1, 1, 3]))
        table = rng.normal(0, 1.5, (batch, scores_at + classes + 1, first_cell + step * columns * rows + 2))
        if activation == "none":
            table[:, scores_at - 2 :] = rng.random(table[:, scores_at - 2 :].shape)
        table[:, 1 : scores_at - 2] += 1
        outputs[name] = (table.transpose(0, 2, 1) if last else table).astype(rng.choice([np.float16, np.float32]), "C")
        starts = 1, 0, scores_at - 2, scores_at
        box, size, objectness, scores = (Span(name, at, first_cell, last, step) for at in starts)
        objectness, size = objectness if has_objectness else None, size if size_apart else None
        levels.append(Level(columns, rows, (4.0, 3.0), box, scores, objectness, (9.0, 7.0), size=size))
    background = rng.choice([None, "before", "after"]) if activation == "softmax" else None
    iou = None if rng.random() < 0.2 else float(rng.uniform(0.1, 0.8))
    head = Head("random", classes, tuple(levels), str(coding), str(activation), bins, 0.5, background, iou)
    exponents = (0.4, 0.6) if has_objectness and rng.random() < 0.5 else (1.0, 1.0)
    peaks = bool(activation != "softmax" and not has_objectness and rng.random() < 0.4)
    head = replace(head, variances=(0.1, 0.2), y_first=y_first, exponents=exponents, peaks=peaks)
    return spec_for(head, batch), outputs


def listed(boxes, scores, class_id, classes, iou=0.5):
    """A head that proposes exactly these boxes, in the pixels of a 1024x1024 frame."""
    table = np.zeros((1, classes, len(boxes)), np.float32)
    table[0, class_id, np.arange(len(boxes))] = scores
    head = Head(
        "list",
        classes,
        (Level(len(boxes), 1, (1 / 128, 1 / 128), Span("boxes"), Span("scores")),),
        "xyxy",
        "none",
        iou=iou,
    )
    return spec_for(head, 1, 8, 8), {"boxes": np.asarray(boxes, np.float32).T[None].copy(), "scores": table}


def crowd(rng, count, classes, per_object=10, side=640):
    """Boxes, scores and classes as a detector proposes them: several near copies of each object."""
    objects = max(count // per_object, 1)
    owner = rng.integers(objects, size=count)
    size = np.exp(rng.uniform(np.log(side / 50), np.log(side / 5), (objects, 2)))[owner]
    centre = rng.uniform(side / 8, side * 7 / 8, (objects, 2))[owner] + size * rng.normal(0, 0.04, (count, 2))
    size = size * rng.uniform(0.9, 1.1, (count, 2))
    boxes = np.hstack([centre - size / 2, centre + size / 2]).astype(np.float32)
    return boxes, rng.uniform(0.26, 1, count).astype(np.float32), rng.integers(classes, size=objects)[owner]


def greedy_nms(boxes, scores, class_id, threshold):
    """The textbook loop, in float64."""
    boxes, kept = boxes.astype(np.float64), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    for index in sorted(range(len(boxes)), key=lambda index: -scores[index]):
        sides = np.minimum(boxes[kept, 2:], boxes[index, 2:]) - np.maximum(boxes[kept, :2], boxes[index, :2])
        shared = sides.clip(0).prod(axis=1)
        if not (
            (class_id[kept] == class_id[index]) & (shared / (areas[kept] + areas[index] - shared) > threshold)
        ).any():
            kept.append(index)
    return kept
