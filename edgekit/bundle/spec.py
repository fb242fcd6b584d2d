"""What describes a model that is not a detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle.head import Head
from edgekit.bundle.recipe import Recipe

TaskName = Literal["detect", "segment", "enhance", "tensor"]
MapKind = Literal["classes", "mask", "values", "image"]

RUNNERS: dict[TaskName, str] = {"detect": "Detector", "segment": "Segmenter", "enhance": "Enhancer", "tensor": "Engine"}


@dataclass(frozen=True)
class Map:
    """An output that covers the network's whole input. It is resized bilinearly, and then:

    classes  each pixel takes its largest channel
    mask     each channel is a probability, after a sigmoid if it holds `logits`
    values   it is left as it is
    image    each channel is value * gain + bias, rounded to a byte
    """

    output: str
    kind: MapKind
    channels: int
    height: int
    width: int
    channels_last: bool = False
    logits: bool = False
    gain: tuple[float, ...] = ()
    bias: tuple[float, ...] = ()
    rgb: bool = False  # an image's first channel is red
    enlargement: int = 1  # how many times the frame's size the result is

    def __post_init__(self) -> None:
        if min(self.channels, self.height, self.width, self.enlargement) < 1:
            raise ValueError("a map's sizes must be positive")
        if self.kind == "classes" and not 2 <= self.channels <= 65536:
            raise ValueError(f"a class map needs from 2 to 65,536 channels, not {self.channels}")
        if self.kind == "image" and not (self.channels in (1, 3) and len(self.gain) == len(self.bias) == self.channels):
            raise ValueError(f"an image needs 1 or 3 channels, not {self.channels}, with a gain and a bias for each")

    def planes(self, tensor: NDArray[Any]) -> NDArray[Any]:
        """One image's output as (channels, height, width)."""
        if self.channels_last:
            return tensor.reshape(self.height, self.width, self.channels).transpose(2, 0, 1)
        return tensor.reshape(self.channels, self.height, self.width)

    def result(self, frame_width: int, frame_height: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and type of what a frame of this size gets."""
        size = frame_height * self.enlargement, frame_width * self.enlargement
        if self.kind == "classes":
            return size, np.min_scalar_type(self.channels - 1)
        if self.kind == "image":
            return size if self.channels == 1 else (*size, 3), np.dtype(np.uint8)
        return size if self.channels == 1 else (self.channels, *size), np.dtype(np.float32)


@dataclass(frozen=True)
class TensorInput:
    """An input that the application fills itself."""

    input: str
    shape: tuple[int, ...]  # without the batch axis
    dtype: str
    usual: tuple[float, float] = (0.0, 1.0)  # the range from which generated samples are drawn


@dataclass(frozen=True)
class Scaling:
    """How 16-bit counts become bytes: `low` is black and `high` white, linearly between them."""

    low: float
    high: float
    percentiles: bool = False  # both are percentiles of each frame's own counts

    def __post_init__(self) -> None:
        if not 0 <= self.low < self.high <= (100 if self.percentiles else 65535):
            raise ValueError("a scaling needs a low end below its high end, from 0 to 65535 or from 0% to 100%")

    def __str__(self) -> str:
        if self.percentiles:
            return f"each frame's percentiles {self.low:g} to {self.high:g}"
        return f"counts {self.low:g} to {self.high:g}"

    def to_bytes(self, counts: NDArray[Any]) -> NDArray[np.uint8]:
        low, high = self.low, self.high
        if self.percentiles:
            values = (counts[..., :3] if counts.ndim == 3 else counts).ravel()  # without alpha
            ranks = np.array([max(1, round(end / 100 * values.size)) for end in (low, high)])
            if values.dtype == np.uint16:  # counting is faster than sorting
                low, high = np.bincount(values).cumsum().searchsorted(ranks).tolist()
            else:
                low, high = np.partition(values, ranks - 1)[ranks - 1].tolist()
        scaled = (counts - np.float32(low)) * np.float32(255 / (high - low or 1))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)


MAX_BATCH = 64

Origin = Literal["given", "read", "measured", "assumed"]


@dataclass(frozen=True)
class ModelSpec:
    """All that is particular to a model, apart from its graph."""

    recipes: tuple[Recipe, ...]  # one an image input; boxes are in the pixels of the first one's frame
    head: Head | None  # None: it is no detector, or the application brings its own decode function
    names: tuple[str, ...]
    batch: int = 1  # the most images that one run takes; a graph's batch axis is this number, or free
    origins: dict[str, Origin] = field(default_factory=dict)  # by setting: "color", "fit", "anchors", "names"...
    frame: tuple[int, int] | None = None  # the camera's width and height, where the input was fitted to them
    maps: tuple[Map, ...] = ()  # a segmenter's or an enhancer's outputs
    scaling: Scaling | None = None  # of 16-bit frames
    tensors: tuple[TensorInput, ...] = ()  # an Engine's inputs, in place of recipes
    unbatched: bool = False  # the source's tensors have no batch axis, and the graph's have one more axis, of 1

    def __post_init__(self) -> None:
        if bool(self.recipes) == bool(self.tensors) or not 1 <= self.batch <= MAX_BATCH:
            raise ValueError(f"a model needs an input and a batch from 1 to {MAX_BATCH}")
        if self.frame and min(self.frame) < 1:
            raise ValueError("a frame's sides must be positive")
        if self.head and len(self.names) != self.head.classes:
            raise ValueError(f"there are {len(self.names)} class names for {self.head.classes} classes")

    @property
    def task(self) -> TaskName:
        if self.maps:
            return "enhance" if self.maps[0].kind == "image" else "segment"
        return "tensor" if self.tensors else "detect"

    @property
    def inputs(self) -> Sequence[Recipe | TensorInput]:
        return self.recipes or self.tensors

    def check_fits(self, inputs: Mapping[str, Sequence[int]], outputs: Mapping[str, Sequence[int]]) -> None:
        """Raise ValueError unless a network has the tensors described here. Shapes have no batch axis."""
        described = {recipe.input: recipe.shape for recipe in self.inputs}
        actual = {name: tuple(shape) for name, shape in inputs.items()}
        if described != actual:
            raise ValueError(f"the recipe makes {described}, but the network takes {actual}")
        if self.head:
            self.head.check_fits(outputs)
        for one in self.maps:
            if prod(outputs.get(one.output, ())) != one.channels * one.height * one.width:
                raise ValueError(f"the network has no {one.channels}x{one.height}x{one.width} output {one.output!r}")
