"""YOLOX's anchor-free head: a centre offset, a logarithmic size and an objectness for each cell."""

from collections.abc import Iterator
from dataclasses import replace

from edgekit.bundle import Head
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.family import MASK_COEFFICIENTS, Anchors, HeadCandidate, HeadFamily, Layout, looks_like_yolo

GEOMETRIC_MEAN = (0.5, 0.5)  # of class and objectness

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
                yield replace(head, exponents=GEOMETRIC_MEAN)

    def without_decoding(self, trace: DecodeTrace, head: Head, anchors: Anchors | None) -> HeadCandidate | None:
        """Accept only separate branches, since one map could as well be an anchor-based head with one anchor."""
        decoupled = head.levels[0].box.output != head.levels[0].scores.output
        plain = decoupled and head.exponents != GEOMETRIC_MEAN
        return HeadCandidate(head, "assumed") if plain and looks_like_yolo(trace, head) else None
