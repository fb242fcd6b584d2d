"""YOLOv8's layout. Very narrow, it is the embedded sample."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import nn

from edgekit.layers.blocks import SPPF, C2f
from engines.networks.heads.distribution import DistributionHead
from engines.networks.parts import Backbone, PathAggregation, Yolo, strided_conv


def yolov8(
    classes: int, widths: Sequence[int], depths: Sequence[int] = (1, 2, 2, 1), hidden: int | None = None
) -> Yolo:
    """`widths` are the channels at strides 2 to 32, and `hidden` those inside the head."""
    stages = [
        nn.Sequential(strided_conv(inputs, outputs), C2f(outputs, outputs, depth))
        for (inputs, outputs), depth in zip(pairwise(widths), depths, strict=True)
    ]
    stages[-1].append(SPPF(widths[-1], widths[-1]))
    return Yolo(
        Backbone([strided_conv(3, widths[0]), *stages]),
        PathAggregation(widths[2:], partial(C2f, shortcut=False)),
        DistributionHead(widths[2:], (8, 16, 32), classes, hidden),
    )
