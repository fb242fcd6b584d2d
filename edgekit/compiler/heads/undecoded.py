"""Graphs that stop before decoding their boxes, so that only the maps' own values show what they hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgekit.bundle import Head, Level, Span
from edgekit.compiler.heads.grids import grid_heads, uses_every_channel
from edgekit.compiler.heads.reading import HeadCandidate, tensors_of
from edgekit.compiler.heads.tail import MOVING, Tail
from edgekit.tasks.detection.decode import Floats

Anchors = Sequence[Sequence[float]]
"""For each map from the finest on: width, height, width, height... in network pixels."""

_STANDARD_ANCHORS: dict[str, Anchors] = {
    "YOLOv5": ((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326)),
    "YOLOv7": ((12, 16, 19, 36, 40, 28), (36, 75, 76, 55, 72, 146), (142, 110, 192, 243, 459, 401)),
    "YOLOv5-P6": (
        (19, 27, 44, 40, 38, 94),
        (96, 68, 86, 152, 180, 137),
        (140, 301, 303, 264, 238, 542),
        (436, 615, 739, 380, 925, 792),
    ),
}
_USUAL_BINS = (8, 16, 17)
_RARE = -1.5  # a score's mean logit is below this, since most cells hold no object


def is_undecoded(tail: Tail) -> bool:
    """The mean over a distribution's bins, which some exports keep, needs no grid either."""
    return tail.operators <= MOVING | {"Sigmoid", "Softmax", "Conv", "MatMul"}


def undecoded_readings(tail: Tail, size: tuple[int, int], anchors: Anchors | None) -> list[HeadCandidate]:
    """The heads that use every channel and whose channels look the part, the usual one first."""
    readings = []
    for head in grid_heads(tail, size):
        fits = uses_every_channel(tail, head) and all(_looks_right(tail, head, level) for level in head.levels)
        if not fits or _may_be_another_coding(tail, head):
            continue
        if head.coding != "yolov5":
            readings.append(HeadCandidate(head, "assumed"))
            continue
        owner = "" if anchors else _anchors_owner(tail, head)
        if anchored := _with_anchors(head, anchors or _STANDARD_ANCHORS[owner]):
            readings.append(HeadCandidate(anchored, "assumed", assumed_anchors=owner))
    return sorted(readings, key=lambda reading: reading.head.cell_offset != _usual_offset(tail, reading.head))


def _may_be_another_coding(tail: Tail, head: Head) -> bool:
    """Some detectors have maps of these very shapes and decode them in a way of their own."""
    if head.bins > 1:
        return False
    if len(head.levels) == 1 or "Softmax" in tail.operators:
        return True
    # Darknet's YOLOv4 has Mish. Its YOLOv3 has leaky ReLU like YOLOv7-tiny, but no pooling.
    kinds = {node.op_type for node in tail.model.graph.node}
    is_darknet = bool(kinds & {"Mish", "Softplus"}) or ("LeakyRelu" in kinds and "MaxPool" not in kinds)
    return head.coding == "yolov5" and is_darknet


def _anchors_owner(tail: Tail, head: Head) -> str:
    """YOLOv7 is told by SiLU together with pooling that halves the maps. Its tiny form has YOLOv5's anchors."""
    if len(tensors_of(head)) == 4:
        return "YOLOv5-P6"
    nodes = tail.model.graph.node
    strides = [
        attribute.ints
        for node in nodes
        if node.op_type == "MaxPool"
        for attribute in node.attribute
        if attribute.name == "strides"
    ]
    has_silu = sum(node.op_type == "Sigmoid" for node in nodes) > len(head.levels)
    return "YOLOv7" if has_silu and [2, 2] in map(list, strides) else "YOLOv5"


def _looks_right(tail: Tail, head: Head, level: Level) -> bool:
    def means(span: Span, count: int) -> Floats:
        return tail.values[span.output][0, span.channel : span.channel + count].mean(axis=(1, 2))

    box, scores = means(level.box, 4 * head.bins), means(level.scores, head.classes)
    if level.objectness:
        coding = "yolov5" if level.box.output == level.scores.output else "yolox"
        return head.coding == coding and means(level.objectness, 1)[0] < _RARE and np.abs(box[:2]).max() < 1.5
    # Plain distances are left out: nothing shows whether they are in cells, in pixels or logarithms.
    return head.bins in _USUAL_BINS and scores.max() < min(_RARE, box.reshape(4, -1).max(axis=1).min())


def _usual_offset(tail: Tail, head: Head) -> float:
    """NanoDet-Plus, which joins its levels in one output, and mmdetection's five-level GFL use a cell's corner."""
    return 0.0 if (head.bins == 8 and len(tail.outputs) == 1) or (head.bins, len(head.levels)) == (17, 5) else 0.5


def _with_anchors(head: Head, anchors: Anchors) -> Head | None:
    maps = Counter(level.box.output for level in head.levels).values()
    if [2 * count for count in maps] != [len(sizes) for sizes in anchors]:
        return None
    pairs = [(float(sizes[at]), float(sizes[at + 1])) for sizes in anchors for at in range(0, len(sizes), 2)]
    return replace(
        head, levels=tuple(replace(level, anchor=pair) for level, pair in zip(head.levels, pairs, strict=True))
    )
