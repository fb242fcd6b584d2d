"""What is known about a model before it runs, in the form that a TOML recipe has."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from edgekit.bundle import Head, Level, Origin, Span
from edgekit.bundle.head import Activation, BoxCoding
from edgekit.bundle.recipe import Color, Fit
from edgekit.tasks.task import DEFAULT_IOU

MAX_SIDE = 8192

Count = Annotated[int, Meta(ge=1)]
Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Pixel = Annotated[float, Meta(ge=-1e6, le=1e6)]


class SpanSettings(Struct, frozen=True, forbid_unknown_fields=True):
    output: str
    channel: int = 0
    cell: int = 0
    channels_last: bool = False

    def span(self) -> Span:
        return Span(**msgspec.structs.asdict(self))


class LevelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A feature map has a `stride`. A list has a `count` of boxes, in pixels unless they are `normalised`."""

    box: SpanSettings
    scores: SpanSettings
    objectness: SpanSettings | None = None
    stride: Annotated[float, Meta(ge=1, le=MAX_SIDE)] | None = None
    count: Count | None = None
    normalised: bool = False
    anchor: tuple[Positive, Positive] | None = None

    def __post_init__(self) -> None:
        if (self.stride is None) == (self.count is None):
            raise ValueError("a level needs either `stride` or `count`")

    def level(self, width: int, height: int) -> Level:
        if self.stride:
            grid = math.ceil(width / self.stride), math.ceil(height / self.stride), (self.stride, self.stride)
        else:
            grid = self.count or 1, 1, (float(width), float(height)) if self.normalised else (1.0, 1.0)
        objectness = self.objectness.span() if self.objectness else None
        return Level(*grid, self.box.span(), self.scores.span(), objectness, self.anchor or (0.0, 0.0))


class HeadSettings(Struct, frozen=True, forbid_unknown_fields=True):
    classes: Count
    coding: BoxCoding
    levels: tuple[LevelSettings, ...]
    activation: Activation = "sigmoid"
    bins: Count = 1
    cell_offset: Annotated[float, Meta(ge=0, le=1)] = 0.5
    background: Literal["before", "after"] | None = None
    nms: bool = True

    def __post_init__(self) -> None:
        if self.coding == "yolov5" and not all(level.anchor for level in self.levels):
            raise ValueError("each level of a yolov5 head needs an `anchor`")
        if self.coding not in ("xyxy", "cxcywh") and not all(level.stride for level in self.levels):
            raise ValueError(f"each level of a {self.coding} head needs a `stride`")

    def head(self, width: int, height: int) -> Head:
        levels = tuple(level.level(width, height) for level in self.levels)
        return Head(
            "described",
            self.classes,
            levels,
            self.coding,
            self.activation,
            self.bins,
            self.cell_offset,
            self.background,
            iou=DEFAULT_IOU if self.nms else None,
        )


class RecipeSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """None: not known."""

    color: Color | None = None
    mean: tuple[Pixel, ...] | None = None
    std: tuple[Positive, ...] | None = None
    fit: Fit | None = None
    pad: Annotated[int, Meta(ge=0, le=255)] | None = None
    size: tuple[Side, Side] | None = None
    names: tuple[str, ...] | None = None
    anchors: tuple[tuple[Positive, ...], ...] | None = None
    iou: Annotated[float, Meta(gt=0, le=1)] | None = None
    head: HeadSettings | None = None
    other_inputs: "tuple[RecipeSettings, ...] | None" = None  # where a second or later image's recipe differs

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, 3):
                raise ValueError(f"`{name}` has {len(values)} values, and needs one, or one for each of 3 channels")

    @property
    def known(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def over(self, other: "RecipeSettings") -> "RecipeSettings":
        """These settings, with the other's where they have none."""
        return RecipeSettings(**other.known | self.known)


def merged(layers: Iterable[tuple[Origin, RecipeSettings]]) -> tuple[RecipeSettings, dict[str, Origin]]:
    """Each setting from the first layer that has it, and where it came from."""
    settings = RecipeSettings()
    origins: dict[str, Origin] = {}
    for origin, layer in layers:
        settings, origins = settings.over(layer), dict.fromkeys(layer.known, origin) | origins
    return settings, origins
