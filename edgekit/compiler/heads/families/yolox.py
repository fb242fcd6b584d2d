"""The anchor-free head of YOLOX and YuNet: a centre offset, a logarithmic size and an objectness for each cell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgekit.bundle import Extras, Head, Level
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.families.recipes import PLAIN_TOP_LEFT
from edgekit.compiler.heads.family import (
    MASK_COEFFICIENTS,
    Anchors,
    Grid,
    HeadCandidate,
    HeadFamily,
    Layout,
    guess,
    looks_like_yolo,
)
from edgekit.compiler.heads.feature_maps import FeatureMap, levels_on, read_grids
from edgekit.compiler.preprocessing.recipe_settings import Size

_GEOMETRIC_MEAN = (0.5, 0.5)  # of class and objectness
_IOU = 0.65


class YoloxFamily(HeadFamily):
    """Its boxes, classes and objectness come from a branch each, or are concatenated in one map."""

    def from_maps(self, layout: Layout) -> Iterator[Head]:
        """Yield the heads with four box channels."""
        first, *others = layout.slots
        if not others:
            for extra in (0, MASK_COEFFICIENTS):
                if (classes := first.channels - 5 - extra) > 0:
                    yield Head("YOLOX", classes, layout.coupled_levels((0, 5, 4)), "yolox", iou=_IOU)
        elif first.channels == 4:
            head = Head("YOLOX", others[0].channels, layout.decoupled_levels(), "yolox", iou=_IOU)
            yield head
            if others[1:]:
                yield replace(head, exponents=_GEOMETRIC_MEAN)

    def without_decoding(self, trace: DecodeTrace, head: Head, anchors: Anchors | None) -> HeadCandidate | None:
        """Accept only separate branches, since one map could as well be an anchor-based head with one anchor."""
        decoupled = head.levels[0].box.output != head.levels[0].scores.output
        plain = decoupled and head.exponents != _GEOMETRIC_MEAN
        return HeadCandidate(head, "assumed") if plain and looks_like_yolo(trace, head) else None

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield YuNet's head, which has a branch of landmarks too, with the score that it is trained with."""
        for (classes, points), levels in read_grids(trace, grids, (4,), _read):
            extras = Extras("keypoints", points)
            yield guess(Head("YuNet", classes, levels, "yolox", iou=0.3, extras=extras), PLAIN_TOP_LEFT)


def _read(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[tuple[int, int], list[Level]] | None:
    box, classes, objectness, points = maps
    if (box.channels, objectness.channels) != (4, 1) or points.channels % 2 or points.is_mostly_background:
        return None
    if not objectness.is_mostly_background or objectness.means[0] > classes.means.max():
        return None
    levels = levels_on(grid, box.runs(1), classes.runs(1), objectness.runs(1), points.runs(1))
    return (classes.channels, points.channels), levels
