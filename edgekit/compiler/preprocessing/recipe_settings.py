"""What is known about a model before it runs, with the keys of a TOML recipe, and how the user's values are read."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
from msgspec import Meta, Struct

from edgekit.bundle import Head, Level, Origin, Span
from edgekit.bundle.head import Activation, BoxCoding
from edgekit.bundle.recipe import Color, Fit
from edgekit.errors import InputError, option
from edgekit.media.files import read_text
from edgekit.media.names import names_in, read_names
from edgekit.tasks.task import DEFAULT_IOU

MAX_SIDE = 8192

Size = tuple[int, int]  # width and height
Count = Annotated[int, Meta(ge=1)]
Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Pixel = Annotated[float, Meta(ge=-1e6, le=1e6)]


class SpanSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A `Span`, as a recipe file describes it."""

    output: str
    channel: int = 0
    cell: int = 0
    channels_last: bool = False

    def span(self) -> Span:
        """Build the span."""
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
        """Build the level for an input of this size."""
        if self.stride:
            grid = math.ceil(width / self.stride), math.ceil(height / self.stride), (self.stride, self.stride)
        else:
            grid = self.count or 1, 1, (float(width), float(height)) if self.normalised else (1.0, 1.0)
        objectness = self.objectness.span() if self.objectness else None
        return Level(*grid, self.box.span(), self.scores.span(), objectness, self.anchor or (0.0, 0.0))


class HeadSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A `Head`, as a recipe file describes it."""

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
        """Build the head for an input of this size."""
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
    """The keys of a recipe file. A value that is not known is None."""

    color: Color | None = None
    mean: tuple[Pixel, ...] | None = None
    std: tuple[Positive, ...] | None = None
    fit: Fit | None = None
    pad: Annotated[int, Meta(ge=0, le=255)] | None = None
    size: tuple[Side, Side] | None = None
    names: tuple[str, ...] | None = None
    anchors: tuple[tuple[Positive, ...], ...] | None = None
    iou: Annotated[float, Meta(gt=0, le=1)] | None = None
    conf: Annotated[float, Meta(ge=0, le=1)] | None = None
    class_agnostic: bool | None = None
    head: HeadSettings | None = None
    other_inputs: "tuple[RecipeSettings, ...] | None" = None  # where a second or later image's recipe differs

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, 3):
                raise ValueError(f"`{name}` has {len(values)} values, and needs one, or one for each of 3 channels")

    @property
    def known(self) -> dict[str, Any]:
        """The settings that have a value."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    @property
    def nms(self) -> dict[str, Any]:
        """The known settings that are also fields of `Head`, and replace the model's own."""
        return {name: value for name, value in self.known.items() if name in ("iou", "conf", "class_agnostic")}

    def over(self, other: "RecipeSettings") -> "RecipeSettings":
        """Return these settings, with the other's values where these have none."""
        return RecipeSettings(**other.known | self.known)

    def as_options(self, keys: Iterable[str]) -> str:
        """Spell these settings as the options that would give them."""

        def short(value: str | tuple[float, ...]) -> object:
            if isinstance(value, str):
                return value
            numbers = tuple(int(one) if one == int(one) else float(f"{one:g}") for one in value)
            return numbers if len(numbers) > 1 else numbers[0]

        return " ".join(option(key, short(self.known[key])) for key in keys)


def merge_settings(layers: Iterable[tuple[Origin, RecipeSettings]]) -> tuple[RecipeSettings, dict[str, Origin]]:
    """Take each setting from the first layer that has it, and return where each came from too."""
    settings = RecipeSettings()
    origins: dict[str, Origin] = {}
    for origin, layer in layers:
        settings, origins = settings.over(layer), dict.fromkeys(layer.known, origin) | origins
    origins.pop("other_inputs", None)
    return settings, origins


def given_settings(options: Mapping[str, Any], recipe: str | os.PathLike[str] | None) -> RecipeSettings:
    """Check the user's options, and return them over the values of their TOML recipe file."""
    try:
        settings = _checked(dict(options), Path())
    except InputError:  # it is about the file of names, and has its own fix
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"An option is not usable: {error}. Correct it, or leave it out.") from None
    return settings.over(read_recipe(Path(recipe))) if recipe else settings


def read_recipe(path: Path) -> RecipeSettings:
    """Read and check a TOML recipe file."""
    text = read_text(path)
    try:
        return _checked(msgspec.toml.decode(text), path.parent)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The recipe {path} is not usable: {error}. docs/models.md lists its keys.") from None


def _checked(values: dict[str, Any], folder: Path) -> RecipeSettings:
    """Convert loosely typed values, or raise ValueError. The path of a file of names is relative to `folder`."""
    for key, choices in (("color", get_args(Color)), ("fit", get_args(Fit))):
        if key in values:
            values[key] = str(values[key]).strip().lower().replace("grey", "gray")
            if values[key] not in choices:
                raise ValueError(f"{key} is {values[key]!r}, and must be one of {', '.join(choices)}")
    for key in {"mean", "std", "size"}.intersection(values):
        values[key] = np.atleast_1d(values[key]).tolist()
    if len(values.get("size", ())) == 1:
        values["size"] *= 2
    if isinstance(names := values.get("names"), str | os.PathLike):
        values["names"] = read_names(folder / names)
    elif names is not None:
        values["names"] = names_in(names if isinstance(names, dict) else list(names))
    return _in_pixels(msgspec.convert(values, RecipeSettings))


def _in_pixels(settings: RecipeSettings) -> RecipeSettings:
    """Scale a mean and std that are fractions of 255, as in PyTorch. A mean of 0 with a std of 1 is plain pixels."""
    if settings.other_inputs:
        settings = msgspec.structs.replace(settings, other_inputs=tuple(map(_in_pixels, settings.other_inputs)))
    mean, std = max(settings.mean or (0,)), max(settings.std or (1,))
    if std < 1 < mean or 0 < mean < 1 < std:
        raise ValueError(
            "mean and std are in different units. Give both in pixels from 0 to 255, or both as fractions of 255;"
            " a factor that multiplies the pixels is 1 / std"
        )
    if not (mean <= 1 and std <= 1 and (mean > 0 or std < 1)):
        return settings
    scaled = {
        key: tuple(round(255 * value, 6) for value in settings.known[key])
        for key in {"mean", "std"} & {*settings.known}
    }
    return msgspec.structs.replace(settings, **scaled)
