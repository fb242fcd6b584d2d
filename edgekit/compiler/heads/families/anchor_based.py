"""Anchor-based heads with objectness, as in YOLOv5 and YOLOv7: one map a level, with a run of channels an anchor."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from edgekit.bundle import Head
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.family import (
    MASK_COEFFICIENTS,
    Anchors,
    HeadCandidate,
    HeadFamily,
    Layout,
    channel_means,
    looks_like_yolo,
    tensors_of,
)

_CERTAIN_LOGIT = 3.0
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


class AnchorBasedFamily(HeadFamily):
    """Each anchor has four box channels, an objectness, the classes, and perhaps mask coefficients."""

    def from_maps(self, layout: Layout) -> Iterator[Head]:
        """Yield a head for each number of anchors a cell. Their sizes are left at zero, for the verifier to fit."""
        if len(layout.slots) > 1:
            return
        channels = layout.slots[0].channels
        for extra in (0, MASK_COEFFICIENTS):
            for anchors in (3, 1, 2, 4, 5):
                width, rest = divmod(channels, anchors)
                if not rest and (classes := width - 5 - extra) > 0:
                    levels = layout.coupled_levels(*((at, at + 5, at + 4) for at in range(0, channels, width)))
                    yield Head("YOLOv5", classes, levels, "yolov5", iou=0.6)

    def without_decoding(self, trace: DecodeTrace, head: Head, anchors: Anchors | None) -> HeadCandidate | None:
        """Accept the head with the user's anchors, or else with the standard ones of the model that it resembles."""
        if not looks_like_yolo(trace, head) or _is_darknet(trace):
            return None
        standard = "" if anchors else _likely_model(trace, head)
        anchored = _with_anchors(head, anchors or _STANDARD_ANCHORS[standard])
        if anchored and (alone := by_objectness_alone(anchored)) and not class_is_certain(trace, anchored):
            anchored = alone
        return HeadCandidate(anchored, "assumed", assumed_anchors=standard) if anchored else None


def by_objectness_alone(head: Head) -> Head | None:
    """Return a one-class head of this family with its objectness as its score. Its class channel is never trained."""
    if head.coding != "yolov5" or head.classes > 1:
        return None
    levels = (replace(level, scores=level.objectness or level.scores, objectness=None) for level in head.levels)
    return replace(head, levels=tuple(levels))


def class_is_certain(trace: DecodeTrace, head: Head) -> bool:
    """Tell whether a lone class stays near 1, as in YOLOv5, which multiplies by it. YOLOv7's falls to 0.5."""
    return all(channel_means(trace, level.scores, 1)[0] > _CERTAIN_LOGIT for level in head.levels)


def _is_darknet(trace: DecodeTrace) -> bool:
    """Recognise Darknet's models, whose maps have the same shapes but another box coding.

    YOLOv4 has Mish. YOLOv3 has leaky ReLU, as YOLOv7-tiny does, but no pooling.
    """
    op_types = {node.op_type for node in trace.network.model.graph}
    return bool(op_types & {"Mish", "Softplus"}) or ("LeakyRelu" in op_types and "MaxPool" not in op_types)


def _likely_model(trace: DecodeTrace, head: Head) -> str:
    """Choose the standard anchors. YOLOv7 has SiLU and pooling at stride 2; YOLOv7-tiny has YOLOv5's anchors."""
    if len(tensors_of(head)) == 4:
        return "YOLOv5-P6"
    graph = trace.network.model.graph
    strides = [tuple(node.attributes.get_ints("strides", ())) for node in graph if node.op_type == "MaxPool"]
    has_silu = sum(node.op_type == "Sigmoid" for node in graph) > len(head.levels)
    return "YOLOv7" if has_silu and (2, 2) in strides else "YOLOv5"


def _with_anchors(head: Head, anchors: Anchors) -> Head | None:
    maps = Counter(level.box.output for level in head.levels).values()
    if [2 * count for count in maps] != [len(sizes) for sizes in anchors]:
        return None
    pairs = [(float(sizes[at]), float(sizes[at + 1])) for sizes in anchors for at in range(0, len(sizes), 2)]
    return replace(
        head, levels=tuple(replace(level, anchor=pair) for level, pair in zip(head.levels, pairs, strict=True))
    )
