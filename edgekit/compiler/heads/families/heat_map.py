"""Heads that find objects as the peaks of one heat map: CenterNet and CenterFace."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgekit.bundle import Extras, Head, Level, Span
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.families.recipes import BGR_LETTERBOX, PLAIN_STRETCH
from edgekit.compiler.heads.family import Grid, HeadCandidate, HeadFamily, guess
from edgekit.compiler.heads.feature_maps import FACE_LANDMARKS, FeatureMap, levels_on, read_grids
from edgekit.compiler.preprocessing.recipe_settings import Size


class HeatMapFamily(HeadFamily):
    """The one grid has a heat map, a map of the centres' offsets, one of sizes, and perhaps one of landmarks."""

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield CenterNet's head, with sizes in cells, and CenterFace's, with their logarithms and y before x."""
        for (classes, has_points), levels in read_grids(trace, grids, (3, 4), _read) if len(grids) == 1 else ():
            extras = Extras("keypoints", FACE_LANDMARKS, unit="box") if has_points else None
            if not extras:
                yield guess(Head("CenterNet", classes, levels, "centernet", cell_offset=0.0, peaks=True), BGR_LETTERBOX)
            yield guess(Head("CenterFace", classes, levels, "ssd", iou=0.3, extras=extras, y_first=True), PLAIN_STRETCH)


def _read(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[tuple[int, bool], list[Level]] | None:
    heat, offsets, sizes, *points = maps
    if (offsets.channels, sizes.channels) != (2, 2) or any(one.channels != FACE_LANDMARKS for one in points):
        return None
    if not heat.is_mostly_background or sizes.means.mean() < offsets.means.mean():
        return None
    extra = points[0].runs(1) if points else ()
    [level] = levels_on(grid, offsets.runs(1), heat.runs(1), extra=extra, anchor=grid.stride)
    return (heat.channels, bool(points)), [replace(level, size=Span(sizes.name))]
