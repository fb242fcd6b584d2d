"""Anchor-based heads with objectness, as in YOLOv5 and YOLOv7: one map a level, with a run of channels an anchor."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from edgekit.bundle import Head, Level
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.families.recipes import UNIT_STRETCH
from edgekit.compiler.heads.family import (
    BACKGROUND_LOGIT,
    MASK_COEFFICIENTS,
    Anchors,
    Grid,
    HeadCandidate,
    HeadFamily,
    Layout,
    channel_means,
    guess,
    looks_like_yolo,
    tensors_of,
)
from edgekit.compiler.heads.feature_maps import FeatureMap, levels_on, read_grids, with_anchors
from edgekit.compiler.preprocessing.recipe_settings import Size
from edgekit.tasks.detection.decode import Floats, sigmoid

_CERTAIN_LOGIT = 3.0
_MOST_LABELS = 3.0  # for one object. Eight coordinates near zero would count as four
STANDARD_ANCHORS: dict[str, Anchors] = {
    "YOLOv5": ((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326)),
    "YOLOv7": ((12, 16, 19, 36, 40, 28), (36, 75, 76, 55, 72, 146), (142, 110, 192, 243, 459, 401)),
    "YOLOv5-P6": (
        (19, 27, 44, 40, 38, 94),
        (96, 68, 86, 152, 180, 137),
        (140, 301, 303, 264, 238, 542),
        (436, 615, 739, 380, 925, 792),
    ),
}
_DARKNET_ANCHORS: dict[str, Anchors] = {
    "YOLOv3": STANDARD_ANCHORS["YOLOv5"],
    "YOLOv4": STANDARD_ANCHORS["YOLOv7"],
    "YOLOv3-tiny": ((10, 14, 23, 27, 37, 58), (81, 82, 135, 169, 344, 319)),
    "YOLOv4-tiny": ((23, 27, 37, 58, 81, 82), (81, 82, 135, 169, 344, 319)),
    "Yolo-Fastest": ((12, 18, 37, 49, 52, 132), (115, 73, 119, 199, 242, 238)),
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
        if not can_be_classes(np.array([channel_means(trace, level.scores, head.classes) for level in head.levels])):
            return None
        standard = "" if anchors else _likely_model(trace, head)
        anchored = with_anchors(head, anchors or STANDARD_ANCHORS[standard])
        anchored = anchored and (without_untrained_class(trace, anchored) or anchored)
        return HeadCandidate(anchored, "assumed", assumed_anchors=standard) if anchored else None

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield the head in Darknet's coding and in YOLOv5's, with each set of Darknet's anchors and with none."""
        for classes, levels in read_grids(trace, grids, (1,), _read):
            darknet, later = (
                Head("Darknet YOLO", classes, levels, "yolov3", iou=0.45),
                Head("YOLOv5", classes, levels, "yolov5", iou=0.6),
            )
            for head, recipe in ((darknet, UNIT_STRETCH), (later, None))[:: 1 if _is_darknet(trace) else -1]:
                for name, anchors in _DARKNET_ANCHORS.items():
                    if anchored := with_anchors(head, anchors):
                        yield guess(anchored, recipe, name)
                yield guess(head, recipe)


def can_be_classes(logits: Floats) -> bool:
    """Tell classes from coordinates, by how many labels these mean logits, a row for each anchor, give an object."""
    return bool(sigmoid(logits.clip(-20)).sum(axis=1).mean() < _MOST_LABELS)


def _read(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[int, list[Level]] | None:
    [one] = maps
    for anchors in (3, 2, 4, 5):
        if one.channels % anchors or (means := one.means.reshape(anchors, -1)).shape[1] <= 5:
            continue
        if means[:, 4].max() < BACKGROUND_LOGIT < means[:, :2].min() and can_be_classes(means[:, 5:]):
            return means.shape[1] - 5, levels_on(grid, one.runs(anchors), one.runs(anchors, 5), one.runs(anchors, 4))
    return None


def by_objectness_alone(head: Head) -> Head | None:
    """Return a one-class head of this family with its objectness as its score. Its class channel is never trained."""
    if head.coding != "yolov5" or head.classes > 1:
        return None
    levels = (replace(level, scores=level.objectness or level.scores, objectness=None) for level in head.levels)
    return replace(head, levels=tuple(levels))


def without_untrained_class(trace: DecodeTrace, head: Head) -> Head | None:
    """Return `by_objectness_alone`, unless the class stays near 1, as in YOLOv5, which multiplies by it.

    YOLOv7's falls to 0.5.
    """
    alone = by_objectness_alone(head)
    if alone and all(channel_means(trace, level.scores, 1)[0] > _CERTAIN_LOGIT for level in head.levels):
        return None
    return alone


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
