"""From a path or a hub address to a `SourceModel`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from edgekit.backends.onnx_runtime import check_onnxruntime
from edgekit.bundle import sha256
from edgekit.compiler.importer import canonical
from edgekit.compiler.importer.checkpoints import DETECTOR, CheckpointKind
from edgekit.compiler.importer.image_inputs import ImageInput, find_image_inputs
from edgekit.compiler.importer.onnx_file import BUNDLE_PRODUCER, explaining_invalid_graph, load_model
from edgekit.errors import ModelError

HUB_PREFIX = "hf://"


@dataclass(frozen=True)
class ImportRules:
    """What a task asks of the importer. The defaults are a detector's."""

    takes_images: bool = True  # False: the application fills the inputs itself, so they may be anything
    cuts_nms_plugin: bool = True
    checkpoints: tuple[CheckpointKind, ...] = (DETECTOR,)  # a checkpoint is exported as the first of these that fits


DETECTOR_RULES = ImportRules()


@dataclass(frozen=True)
class SourceModel:
    """The user's model in FP32, at opset 17 or later, with its own inputs and with its constants as initializers."""

    name: str  # as the user gave it; for messages only
    model: ir.Model = field(repr=False)
    sha256: str
    metadata: dict[str, str]
    inputs: tuple[ImageInput, ...]  # none where the task takes no images
    plugin_iou: float | None  # of the TensorRT NMS plugin that was cut away
    at_own_opset: ir.Model | None = field(repr=False)  # where the opset was raised, the graph before that

    @property
    def batch(self) -> int | None:
        """The size of the images' batch axis, or None if it is free."""
        return self.inputs[0].batch

    @property
    def resizable(self) -> bool:
        """Whether the images may have any width and height."""
        return all(image.width is None and image.height is None for image in self.inputs)


def locate(
    model: str | os.PathLike[str], size: tuple[int, int] | None = None, rules: ImportRules = DETECTOR_RULES
) -> tuple[Path, dict[str, str]]:
    """Return the ONNX file behind a path or `hf://owner/name`, and the metadata that the hub keeps beside it.

    A checkpoint on the hub is exported at `size`, or else at its own.
    """
    if not (name := os.fspath(model)).startswith(HUB_PREFIX):
        return Path(name), {}
    from edgekit.compiler.importer.hub import fetch

    return fetch(name.removeprefix(HUB_PREFIX), size, rules.checkpoints)


def read_source(
    model: str | os.PathLike[str], size: tuple[int, int] | None = None, rules: ImportRules = DETECTOR_RULES
) -> SourceModel:
    """Read the model that `locate` finds, or raise ModelError with what is wrong with it."""
    check_onnxruntime()
    name = os.fspath(model)
    path, hub_metadata = locate(model, size, rules)
    file = load_model(path)
    if rules.takes_images and file.producer == BUNDLE_PRODUCER:
        raise ModelError(
            f"{name} is a graph from a bundle, and is only right with that bundle's recipe."
            " Give the bundle's folder to run it, or the original model to convert again."
        )
    with explaining_invalid_graph(name):
        canonical.refuse_integer_operators(file.model)
        graph, plugin_iou = canonical.cut_nms_plugin(file.model) if rules.cuts_nms_plugin else (file.model, None)
        canonical.widen_to_fp32(graph)
        inputs = find_image_inputs(graph) if rules.takes_images else ()
        raised = canonical.raise_opset(graph)
    digest = sha256(f"{file.sha256}{hub_metadata}".encode()) if hub_metadata else file.sha256
    metadata = hub_metadata | file.metadata
    return SourceModel(name, raised, digest, metadata, inputs, plugin_iou, None if raised is graph else graph)
