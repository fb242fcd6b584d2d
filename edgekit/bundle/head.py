"""How a network's raw outputs become boxes and scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Literal

# In the order of the enums in decode.cu.
BoxCoding = Literal["ltrb", "yolov5", "yolox", "xyxy", "cxcywh", "ssd", "centernet", "yolov3", "fastestdet"]
Activation = Literal["sigmoid", "softmax", "none"]
KeypointUnit = Literal["stride", "anchor", "box"]


@dataclass(frozen=True)
class Extras:
    """The masks, keypoints or angle that a head predicts besides upright boxes and scores.

    With e a cell's extra channels, g its column and row, and s the stride:

    masks      the sum of e times the prototypes is a logit; the mask is where it is positive, inside the box
    keypoints  each point = (g + offset) * s + gain * e * the stride or the anchor, as `unit` says; in the unit of the
               box, its top left corner + (gain * e + offset) * its size. With `visibility`, a logit follows x and y
    angle      the box is rotated about its anchor point by gain * e + offset radians, from x towards y
    """

    kind: Literal["masks", "keypoints", "angle"]
    channels: int
    prototypes: str = ""  # an output of [channels, rows, columns], which covers the network's whole input
    visibility: bool = False
    gain: float = 1.0
    offset: float = 0.0
    sigmoid: bool = False  # an angle's channel goes through a sigmoid first
    unit: KeypointUnit = "stride"

    def __post_init__(self) -> None:
        fits = {"masks": True, "keypoints": self.channels % self.point_channels == 0, "angle": self.channels == 1}
        if self.channels < 1 or not fits[self.kind]:
            raise ValueError(f"{self.channels} channels cannot hold {self.kind}")
        if bool(self.prototypes) != (self.kind == "masks") or not math.isfinite(self.gain + self.offset):
            raise ValueError("masks, and nothing else, need prototypes, and a gain and an offset must be finite")

    @property
    def point_channels(self) -> int:
        """The channels of one keypoint."""
        return 3 if self.visibility else 2

    def __str__(self) -> str:
        points = self.channels // self.point_channels
        return {"masks": "instance masks", "keypoints": f"{points} keypoints", "angle": "oriented boxes"}[self.kind]


@dataclass(frozen=True)
class Span:
    """Where some consecutive channels of a level's cells lie in an output.

    One image's output is read as a table of channels by cells: [channels, ...cells], or [...cells, channels].
    """

    output: str
    channel: int = 0
    cell: int = 0
    channels_last: bool = False
    step: int = 1  # from one of the level's cells to the next in the table; more than 1 where anchors are interleaved

    def cells(self, count: int) -> slice:
        """Return where a level of this many cells lies among the table's."""
        return slice(self.cell, self.cell + (count - 1) * self.step + 1, self.step)

    def table_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return (channels, cells) of an output of this shape, which has no batch axis."""
        channels = shape[-1] if self.channels_last else shape[0]
        return channels, prod(shape) // channels


@dataclass(frozen=True)
class Level:
    """A grid of cells, row by row, with one box each. A map with three anchors is three levels.

    A list of queries or of decoded boxes is a grid of one row, whose stride turns its unit into network pixels.
    """

    columns: int
    rows: int
    stride: tuple[float, float]  # x, y
    box: Span
    scores: Span
    objectness: Span | None = None
    anchor: tuple[float, float] = (0.0, 0.0)  # width and height in network pixels
    extra: Span | None = None  # what the head's `extras` describe
    size: Span | None = None  # the last two box channels, where they do not follow the first two

    @property
    def cells(self) -> int:
        """The number of boxes that the level predicts."""
        return self.columns * self.rows

    def with_spans(self, moved: Callable[[Span], Span]) -> "Level":
        """Return a copy with this function applied to each span."""
        objectness, extra, size = (span and moved(span) for span in (self.objectness, self.extra, self.size))
        box, scores = moved(self.box), moved(self.scores)
        return replace(self, box=box, scores=scores, objectness=objectness, extra=extra, size=size)


@dataclass(frozen=True)
class Head:
    """A detection head: where its boxes and scores lie in the raw outputs, and how they are decoded.

    With t the box channels, g the cell's column and row, and s the stride, the codings are:

    ltrb        corners = (g + cell_offset -/+ t) * s; with bins > 1 (DFL), each t is the mean of a softmax over bins
    yolov5      centre = (g + 2 sigmoid(t) - 0.5) * s, size = (2 sigmoid(t))^2 * anchor
    yolox       centre = (g + t) * s, size = exp(t) * s
    xyxy        corners = t * s
    cxcywh      centre and size = t * s
    ssd         centre = (g + cell_offset) * s + variances[0] * t * anchor, size = exp(variances[1] * t) * anchor
    centernet   centre = (g + cell_offset) * s + t * anchor, size = t * anchor
    yolov3      centre = (g + sigmoid(t)) * s, size = exp(t) * anchor
    fastestdet  centre = (g + tanh(t)) * s, size = sigmoid(t) * anchor

    A score is activation(class channel). Where there is an objectness, which goes through a sigmoid unless the
    activation is none, it is class^exponents[0] * objectness^exponents[1].
    """

    family: str  # for people; nothing is decided by it
    classes: int
    levels: tuple[Level, ...]
    coding: BoxCoding
    activation: Activation = "sigmoid"
    bins: int = 1
    cell_offset: float = 0.5
    background: Literal["before", "after"] | None = None  # a softmax channel next to the classes that is no class
    iou: float | None = 0.7  # None: the head needs no NMS
    multi_label: bool | None = None  # set where the source graph itself picks pairs (True) or best classes (False)
    top_k: int | None = None  # the source graph's own limit on results
    extras: Extras | None = None
    conf: float | None = None  # the source graph's own score threshold, where that is above edgekit's usual one
    class_agnostic: bool = False  # NMS lets a box suppress those of other classes too
    variances: tuple[float, float] = (1.0, 1.0)
    y_first: bool = False  # each pair of box or keypoint channels holds y before x
    exponents: tuple[float, float] = (1.0, 1.0)
    peaks: bool = False  # the scores are a heat map, in which a cell below one of its eight neighbours scores 0

    def __post_init__(self) -> None:
        if self.classes < 1 or self.bins < 1 or not self.levels or any(level.cells < 1 for level in self.levels):
            raise ValueError("a head needs at least one class, bin, level and cell")
        if self.conf is not None and not 0 <= self.conf <= 1:
            raise ValueError("a score threshold must be from 0 to 1")
        if self.bins > 1 and self.coding != "ltrb":
            raise ValueError("only ltrb boxes can have bins")
        if self.bins > 1 and (self.y_first or any(level.size for level in self.levels)):
            raise ValueError("boxes with bins lie in one span, with x first")
        if not all(0 < value < math.inf for value in (*self.variances, *self.exponents)):
            raise ValueError("variances and exponents must be positive")
        if self.exponents != (1, 1) and not all(level.objectness for level in self.levels):
            raise ValueError("only a head with objectness has exponents")
        if self.peaks and (self.activation == "softmax" or any(level.objectness for level in self.levels)):
            raise ValueError("a heat map has no softmax and no objectness")
        if self.background and self.activation != "softmax":
            raise ValueError("only a softmax head has a background channel")
        if any(bool(level.extra) != bool(self.extras) for level in self.levels):
            raise ValueError("a head with extras, and no other, has extra channels in every level")
        if self.oriented and (self.coding != "ltrb" or any(len(set(level.stride)) > 1 for level in self.levels)):
            raise ValueError("only ltrb boxes on square cells can have an angle")

    @property
    def oriented(self) -> bool:
        """Whether its boxes have an angle."""
        return self.extras is not None and self.extras.kind == "angle"

    @property
    def cells_before(self) -> list[int]:
        """For each level, the cells of all earlier ones."""
        return list(accumulate((level.cells for level in self.levels[:-1]), initial=0))

    @property
    def cells(self) -> int:
        """The number of boxes that all levels predict."""
        return sum(level.cells for level in self.levels)

    @property
    def score_channels(self) -> range:
        """The channels that a score depends on, counted from the first class."""
        return range(-(self.background == "before"), self.classes + (self.background == "after"))

    def spans(self, level: Level) -> list[tuple[Span, range]]:
        """List each span of a level, with the channels that are read from it."""
        spans = [(level.box, range(2 if level.size else 4 * self.bins)), (level.scores, self.score_channels)]
        if level.objectness:
            spans.append((level.objectness, range(1)))
        if level.extra and self.extras:
            spans.append((level.extra, range(self.extras.channels)))
        if level.size:
            spans.append((level.size, range(2)))
        return spans

    def check_fits(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise ValueError unless every span lies inside the outputs, whose shapes have no batch axis."""
        if self.extras and (name := self.extras.prototypes):
            shape = shapes.get(name, ())
            if len(shape) != 3 or shape[0] != self.extras.channels:
                raise ValueError(f"the head needs {self.extras.channels} prototypes in {name!r}, not {list(shape)}")
        for level in self.levels:
            for span, read in self.spans(level):
                if span.output not in shapes:
                    raise ValueError(f"the head reads {span.output!r}, but the network's outputs are {list(shapes)}")
                channels, cells = span.table_shape(shapes[span.output])
                first, last = span.channel + read.start, span.channel + read.stop
                end = span.cells(level.cells).stop
                if first < 0 or last > channels or span.cell < 0 or span.step < 1 or end > cells:
                    raise ValueError(
                        f"the head reads channels {first} to {last} of cells {span.cell} to {end}"
                        f" in {span.output!r}, which has {channels} channels and {cells} cells"
                    )
