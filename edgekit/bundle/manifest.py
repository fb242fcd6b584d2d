"""What `manifest.json` holds."""

from dataclasses import dataclass, field
from typing import Any, Literal

from edgekit.bundle.spec import ModelSpec

FORMAT = "edgekit-bundle"
FORMAT_VERSION = 2

Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class GraphVariant:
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
    spec: ModelSpec
    graphs: tuple[GraphVariant, ...]
    source_sha256: str
    report: dict[str, Any] = field(default_factory=dict)  # what convert did and measured; nothing runs by it
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of every other file, filled in when writing
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
