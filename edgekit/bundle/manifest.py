"""What `manifest.json` holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

from edgekit.bundle.head import Head
from edgekit.bundle.recipe import Recipe
from edgekit.bundle.tasks import Map, Scaling, Task, TensorInput

FORMAT = "edgekit-bundle"
FORMAT_VERSION = 2
MAX_BATCH = 64

Precision = Literal["fp32", "fp16", "int8"]
Origin = Literal["given", "read", "measured", "assumed"]


@dataclass(frozen=True)
class Spec:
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
    def task(self) -> Task:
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


@dataclass(frozen=True)
class Graph:
    """One ready form of the network. All of a bundle's graphs have the same input and output names and shapes."""

    file: str
    precision: Precision
    error: float = 0.0  # only in format 1: its distance from the FP32 outputs that the self-test stores
    gpu: bool = True  # a GPU tries these in the manifest's order
    cpu: bool = False  # the CPU runs the first of these
    weakly_typed: bool = False  # FP32-typed Q/DQ, which TensorRT 10 builds with its INT8 and FP16 flags
    plugins: tuple[str, ...] = ()  # the plugin libraries that it needs: files in the bundle, or "edgekit" for our own
    needs_fp32: bool = False  # FP16 would harm parts that `fp32_tensors` does not name, so TensorRT gets no FP16 flag
    ranges: str | None = None  # a JSON file of each tensor's range, by which a DLA on TensorRT 10 runs this in INT8
    fp32_tensors: tuple[str, ...] = ()  # the outputs of a weakly typed graph's nodes that must not run in FP16


@dataclass(frozen=True)
class Manifest:
    spec: Spec
    graphs: tuple[Graph, ...]
    source_sha256: str
    report: dict[str, Any] = field(default_factory=dict)  # what convert did and measured; nothing runs by it
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of every other file, filled in when writing
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
