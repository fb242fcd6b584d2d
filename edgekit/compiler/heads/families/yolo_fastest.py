"""Small YOLOs with boxes, objectness and a softmax over the classes in a map each: Yolo-FastestV2 and FastestDet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgekit.bundle import Head, Level
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.families.recipes import UNIT_BGR_STRETCH
from edgekit.compiler.heads.family import Grid, HeadCandidate, HeadFamily, guess
from edgekit.compiler.heads.feature_maps import FeatureMap, levels_on, read_grids, with_anchors
from edgekit.compiler.preprocessing.recipe_settings import Size

_COCO_ANCHORS = ((12.64, 19.39, 37.88, 51.48, 55.71, 138.31), (126.91, 78.23, 131.57, 214.55, 279.92, 258.87))
_FASTESTDET_EXPONENTS = (0.4, 0.6)


class YoloFastestFamily(HeadFamily):
    """A cell's anchors share its classes."""

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield FastestDet's head for one grid without anchors, and Yolo-FastestV2's for several anchors."""
        for (anchors, classes), levels in read_grids(trace, grids, (3,), _read):
            head = Head("Yolo-FastestV2", classes, levels, "yolov5", "softmax", iou=0.4)
            if len(levels) == 1:
                levels = (replace(levels[0], anchor=(float(size[0]), float(size[1]))),)
                head = replace(head, family="FastestDet", levels=levels, coding="fastestdet", iou=0.45)
                yield guess(replace(head, exponents=_FASTESTDET_EXPONENTS), UNIT_BGR_STRETCH)
            elif anchors > 1:
                if anchored := with_anchors(head, _COCO_ANCHORS):
                    yield guess(anchored, UNIT_BGR_STRETCH, "Yolo-FastestV2")
                yield guess(head, UNIT_BGR_STRETCH)


def _read(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[tuple[int, int], list[Level]] | None:
    box, objectness, classes = maps
    anchors = objectness.channels
    if box.channels != 4 * anchors or not objectness.is_mostly_background:
        return None
    levels = levels_on(grid, box.runs(anchors), classes.runs(1) * anchors, objectness.runs(anchors))
    return (anchors, classes.channels), levels
