"""Heads that predict distances to a box's sides without DFL, and leave them undecoded: SCRFD and its like."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgekit.bundle import Extras, Head, Level
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.families.recipes import SIGNED_TOP_LEFT
from edgekit.compiler.heads.family import Grid, HeadCandidate, HeadFamily, guess
from edgekit.compiler.heads.feature_maps import FeatureMap, levels_on, read_grids
from edgekit.compiler.preprocessing.recipe_settings import Size


class ScrfdFamily(HeadFamily):
    """Each grid has a map of distances in strides, one of scores and perhaps one of landmarks, for 1 or 2 anchors."""

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield the head as measured from a cell's corner, as in SCRFD, and from its centre, as in YOLO."""
        for (anchors, classes, points), levels in read_grids(trace, grids, (2, 3), _read):
            is_scrfd = anchors > 1 or points > 0
            for offset in (0.0, 0.5) if is_scrfd else (0.5, 0.0):
                extras = Extras("keypoints", points, offset=offset) if points else None
                head = Head("SCRFD", classes, levels, "ltrb", cell_offset=offset, iou=0.4, extras=extras)
                yield guess(head, SIGNED_TOP_LEFT) if is_scrfd else guess(replace(head, family="anchor-free", iou=0.65))


def _read(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[tuple[int, int, int], list[Level]] | None:
    box, scores, *points = maps
    anchors, rest = divmod(box.channels, 4)
    if rest or anchors > 2 or scores.channels % anchors or any(one.channels % (2 * anchors) for one in points):
        return None
    if not scores.is_mostly_background or box.means.mean() <= 0:
        return None
    traits = anchors, scores.channels // anchors, points[0].channels // anchors if points else 0
    return traits, levels_on(
        grid, box.runs(anchors), scores.runs(anchors), extra=points[0].runs(anchors) if points else ()
    )
