"""Anchor-free heads that predict the distances to a box's four sides: YOLOv6, v8, v10, YOLO26, GFL, PicoDet, NanoDet.

With DFL (distribution focal loss), each distance is the mean of a softmax over bins. With one bin it is given directly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgekit.bundle import Extras, Head, Level
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.family import (
    BACKGROUND_LOGIT,
    Anchors,
    Grid,
    HeadCandidate,
    HeadFamily,
    Layout,
    channel_means,
    guess,
)
from edgekit.compiler.heads.feature_maps import FeatureMap, levels_on, read_grids
from edgekit.compiler.preprocessing.recipe_settings import Size

_POSSIBLE_BINS = (1, *range(5, 34))
_USUAL_BINS = (8, 16, 17)
_NAME_AND_IOU = {1: ("YOLO26", 0.7), 16: ("YOLOv8", 0.7), 17: ("YOLOv6", 0.65)}  # by the number of bins


class DflFamily(HeadFamily):
    """Distances are measured from a cell's centre or from its corner."""

    def from_maps(self, layout: Layout) -> Iterator[Head]:
        """Yield the heads for each number of bins that fits, with the classes before or after them in one map."""
        first, *others = layout.slots
        if not others:
            for bins in (*_USUAL_BINS, 1):
                if (classes := first.channels - 4 * bins) > 0:
                    yield from _heads(classes, layout.coupled_levels((classes, 0)), bins)
                    yield from _heads(classes, layout.coupled_levels((0, 4 * bins)), bins)
        elif first.channels / 4 in _POSSIBLE_BINS:
            yield from _heads(others[0].channels, layout.decoupled_levels(), first.channels // 4)

    def without_decoding(self, trace: DecodeTrace, head: Head, anchors: Anchors | None) -> HeadCandidate | None:
        """Accept a usual number of bins. Nothing shows whether direct distances are cells, pixels or logarithms."""
        if head.bins not in _USUAL_BINS or not all(_looks_like_dfl(trace, head, level) for level in head.levels):
            return None
        # NanoDet-Plus, which joins its levels in one output, and mmdetection's five-level GFL use a cell's corner.
        from_corner = (head.bins == 8 and len(trace.outputs) == 1) or (head.bins, len(head.levels)) == (17, 5)
        return HeadCandidate(head, "assumed", usual=head.cell_offset == (0.0 if from_corner else 0.5))

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield YOLOv8's head with a branch of keypoints, as its face and pose models have."""
        for (classes, points), levels in read_grids(trace, grids, (3,), _read_with_keypoints):
            extras = Extras("keypoints", points, visibility=True, gain=2.0)
            yield guess(Head("YOLOv8", classes, levels, "ltrb", bins=16, extras=extras))


def _read_with_keypoints(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[tuple[int, int], list[Level]] | None:
    box, scores, points = maps
    if box.channels != 4 * 16 or points.channels % 3 or not scores.is_mostly_background:
        return None
    return (scores.channels, points.channels), levels_on(grid, box.runs(1), scores.runs(1), extra=points.runs(1))


def _heads(classes: int, levels: tuple[Level, ...], bins: int) -> tuple[Head, Head]:
    name, iou = _NAME_AND_IOU.get(bins, ("GFL", 0.6))
    head = Head(name, classes, levels, "ltrb", bins=bins, iou=iou)
    return head, replace(head, cell_offset=0.0, family=name if bins == 8 else "anchor-free")


def _looks_like_dfl(trace: DecodeTrace, head: Head, level: Level) -> bool:
    """Tell whether the class logits are mostly background, and lower than the likeliest bin of each side."""
    peaks = channel_means(trace, level.box, 4 * head.bins).reshape(4, -1).max(axis=1)
    highest_score = channel_means(trace, level.scores, head.classes).max()
    return not level.objectness and bool(highest_score < min(BACKGROUND_LOGIT, peaks.min()))
