"""One way to read a graph's tensors as boxes and scores."""

from dataclasses import dataclass

from edgekit.bundle import Head, Origin


@dataclass(frozen=True)
class HeadCandidate:
    head: Head
    boxes: Origin = "read"  # "assumed": nothing in the graph settles how its boxes are coded
    y_first: bool = False  # the box table holds y before x
    assumed_anchors: str = ""  # whose standard anchors these are
    leaves_out: bool = False  # the graph also gives masks, keypoints or the like


def tensors_of(head: Head) -> list[str]:
    return list(dict.fromkeys(span.output for level in head.levels for span, _ in head.spans(level)))
