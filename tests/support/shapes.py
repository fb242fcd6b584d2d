"""Heads with masks, keypoints or angles, with random outputs."""

import math
from dataclasses import replace

import numpy as np

from edgekit.bundle import Extras, Head, Level, Span
from edgekit.tasks.detection.nms import rotated_corners
from tests.support.backends import assert_same
from tests.support.crowds import crowd, spec_for

WIDTH, HEIGHT = 128, 96
KINDS = {
    "masks": Extras("masks", 8, "prototypes"),
    "keypoints": Extras("keypoints", 15, visibility=True, gain=2.0),
    "bare keypoints": Extras("keypoints", 4, offset=0.5),
    "angle": Extras("angle", 1, gain=math.pi, offset=-math.pi / 4, sigmoid=True),
    "raw angle": Extras("angle", 1),
}


def random_extras(rng, kind, batch=1, classes=2, strides=(8, 16), reach=2.0, bias=-2.0):
    """Boxes reach up to `reach` cells from their own. Each level has a layout and a type of its own."""
    extras, levels, outputs = KINDS[kind], [], {}

    def typed(tensor):
        return tensor.astype(rng.choice([np.float16, np.float32]), "C")

    for stride in strides:
        columns, rows, last, name = WIDTH // stride, HEIGHT // stride, bool(rng.random() < 0.5), f"level{stride}"
        table = rng.normal(0, 1, (batch, 4 + classes + extras.channels, 3 + columns * rows))
        table[:, :4] = rng.uniform(0.1, reach, table[:, :4].shape)
        # Few values, far apart: two paths may round equal scores differently, but never these into another order.
        table[:, 4 : 4 + classes] = (table[:, 4 : 4 + classes] * 8).round() / 8 + bias + 1 / 16
        outputs[name] = typed(table.transpose(0, 2, 1) if last else table)
        box, scores, extra = (Span(name, at, 3, last) for at in (0, 4, 4 + classes))
        levels.append(Level(columns, rows, (stride, stride), box, scores, extra=extra))
    if extras.prototypes:
        outputs[extras.prototypes] = typed(rng.normal(0, 1, (batch, extras.channels, HEIGHT // 4, WIDTH // 4)))
    head = Head("random", classes, tuple(levels), "ltrb", iou=0.4, extras=extras)
    return spec_for(head, batch, WIDTH, HEIGHT), outputs


def turned_crowd(rng, count):
    """Boxes, scores, classes and corners. Near copies of an object lean alike."""
    boxes, scores, class_id = crowd(rng, count, classes=1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return boxes, scores, class_id, rotated_corners(boxes, centres, centres.sum(axis=1) / 100)


def boxes_only(spec):
    levels = tuple(replace(level, extra=None) for level in spec.head.levels)
    return spec.with_head(replace(spec.head, levels=levels, extras=None))


def first_image(outputs, index=0):
    return {name: tensor[index] for name, tensor in outputs.items()}


def assert_same_shapes(found, expected, pixels=2e-3):
    assert_same(found, expected, pixels)
    for name in ("keypoints", "xyxyxyxy", "mask"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert (ours is None) == (theirs is None)
        if name == "mask" and ours is not None:
            assert ours.shape == theirs.shape
            assert np.count_nonzero(ours != theirs) <= 1e-3 * np.count_nonzero(theirs)
        elif ours is not None:
            np.testing.assert_allclose(ours, theirs, atol=pixels, rtol=1e-5)


def polygon_iou(first, second):
    import shapely

    first, second = shapely.polygons(np.float64(first)), shapely.polygons(np.float64(second))
    shared = shapely.area(shapely.intersection(first, second, grid_size=1e-9))
    return shared / np.maximum(shapely.area(first) + shapely.area(second) - shared, 1e-30)


def polygon_nms(corners, scores, class_id, threshold):
    """The textbook loop, on shapely's polygons."""
    kept = []
    for index in np.argsort(-scores, kind="stable").tolist():
        rivals = corners[[other for other in kept if class_id[other] == class_id[index]]]
        near = (rivals.min(axis=1) <= corners[index].max(axis=0)) & (rivals.max(axis=1) >= corners[index].min(axis=0))
        if not (polygon_iou(corners[index], rivals[near.all(axis=1)]) > threshold).any():
            kept.append(index)
    return kept
