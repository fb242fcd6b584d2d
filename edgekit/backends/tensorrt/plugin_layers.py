"""Loading plugin libraries for a build, and finding out whether their layers were used."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgekit.backends.tensorrt.library import TensorRT
from edgekit.errors import EngineError

PLUGINS_BEFORE_FUNCTIONS = (10, 7)  # an earlier parser takes a layer's ONNX function, where the graph has one
BODIES_TAKEN = (
    "the graph holds its layers' standard-op bodies, which this TensorRT runs in place of their plugins."
    " Convert the model again"
)

_FUNCTION_MARK = "| Local Function: "  # in the metadata that the parser gives a layer


@dataclass
class Plugins:
    libraries: Sequence[Path]
    layers: list[str] = field(default_factory=list)  # filled in by the build


def load_libraries(tensorrt: TensorRT, builder: Any, config: Any, plugins: Plugins) -> None:
    if tensorrt.is_rtx:  # its parser aborts the process on one
        raise EngineError(f"{tensorrt.name} cannot build plugins")
    for library in plugins.libraries:
        if not builder.get_plugin_registry().load_library(str(library)):
            raise tensorrt.failure(f"load the plugin library {library.name}")
    config.plugins_to_serialize = [str(library) for library in plugins.libraries]


def parsed_plugin_layers(tensorrt: TensorRT, layers: Sequence[Any]) -> list[str]:
    """Raises where the parser passed a plugin over, which saves the minutes of a build."""
    names = [layer.name for layer in layers if layer.type.name.startswith("PLUGIN")]
    if any(_FUNCTION_MARK in layer.metadata for layer in layers):
        raise EngineError(BODIES_TAKEN)
    if not names:
        raise EngineError(f"{tensorrt.name} gave no layer to a plugin")
    return names


def missing_layers(tensorrt: TensorRT, engine: Any, names: Iterable[str]) -> list[str]:
    """Those that the engine inspector does not list.

    The inspector's word for a plugin's type differs between versions, so a layer is found by its name or its metadata.
    """
    trt, inspector = tensorrt.api, engine.create_engine_inspector()
    text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    listed = json.loads(text, strict=False)["Layers"]  # control characters separate fused layers' metadata
    computing = [entry for entry in listed if entry.get("LayerType") not in ("Reformat", "NoOp")]

    def is_listed(name: str) -> bool:
        numbered = re.compile(rf"{re.escape(name)}(_myl\d+_\d+)?( \[profile \d+\])?")
        return any(
            numbered.fullmatch(entry["Name"]) or f"[ONNX Layer: {name}]" in entry.get("Metadata", "")
            for entry in computing
        )

    return [name for name in names if not is_listed(name)]
