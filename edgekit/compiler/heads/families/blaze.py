"""MediaPipe's detectors of faces, palms and people, which predict a box and its keypoints in pixels."""

from collections.abc import Iterator, Sequence

from edgekit.bundle import Extras, Head, Level
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.families.recipes import SIGNED_LETTERBOX
from edgekit.compiler.heads.family import Grid, HeadCandidate, HeadFamily, guess
from edgekit.compiler.heads.feature_maps import FeatureMap, levels_on, read_grids
from edgekit.compiler.preprocessing.recipe_settings import Size

_PIXEL = (1.0, 1.0)


class BlazeFamily(HeadFamily):
    """Each grid has a map with a score an anchor, and a map with each anchor's centre, size and keypoints."""

    def guesses(self, trace: DecodeTrace, size: Size, grids: list[Grid]) -> Iterator[HeadCandidate]:
        """Yield the head, whose offsets are from a cell's centre."""
        for points, levels in read_grids(trace, grids, (2,), _read):
            extras = Extras("keypoints", points, offset=0.5, unit="anchor")
            yield guess(Head("BlazeFace", 1, levels, "centernet", iou=0.3, extras=extras), SIGNED_LETTERBOX)


def _read(grid: Grid, maps: Sequence[FeatureMap]) -> tuple[int, list[Level]] | None:
    box, scores = maps
    anchors = scores.channels
    width, rest = divmod(box.channels, anchors)
    if rest or width < 6 or width % 2 or scores.means.mean() > 0 or box.means.reshape(anchors, -1)[:, 2:4].mean() < 1:
        return None
    return width - 4, levels_on(
        grid, box.runs(anchors), scores.runs(anchors), extra=box.runs(anchors, 4), anchor=_PIXEL
    )
