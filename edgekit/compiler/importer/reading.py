"""From a path or a hub address to a graph in the compiler's form."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from edgekit.backends.onnx_runtime import check_onnxruntime
from edgekit.bundle import TaskName, sha256
from edgekit.compiler.importer import files, modernise
from edgekit.compiler.importer.inputs import ImageInput, image_inputs
from edgekit.compiler.importer.structure import needed, reads, with_graph
from edgekit.compiler.weights import without_weights
from edgekit.errors import ModelError

HUB_PREFIX = "hf://"
BUNDLE_PRODUCER = "edgekit convert"
USUAL_SIZE_KEY = "edgekit.usual_size"  # a width and height that hold only if the graph takes any size


@dataclass(frozen=True)
class SourceModel:
    """The user's model in FP32, at opset 17 or later, with its own inputs and its weights inside it."""

    name: str  # as the user gave it; for messages only
    model: onnx.ModelProto = field(repr=False)
    sha256: str
    metadata: dict[str, str]
    inputs: tuple[ImageInput, ...]  # none for the task "tensor"
    plugin_iou: float | None = None  # of the TensorRT NMS plugin that was cut away
    # Where the opset was raised, the graph before, without the weights that `model` holds.
    older_form: onnx.ModelProto | None = field(default=None, repr=False)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(image.name for image in self.inputs)

    @property
    def batch(self) -> int | None:
        """None: the batch axis is free."""
        return self.inputs[0].batch

    @property
    def resizable(self) -> bool:
        return all(image.width is None and image.height is None for image in self.inputs)


def read_source(
    model: str | os.PathLike[str], size: tuple[int, int] | None = None, task: TaskName = "detect"
) -> SourceModel:
    """Read an ONNX file, or `hf://owner/name`. A checkpoint there is exported at `size`, else at its own."""
    check_onnxruntime()
    name = os.fspath(model)
    if name.startswith(HUB_PREFIX):
        from edgekit.compiler.importer.hub import fetch

        path, beside = fetch(name.removeprefix(HUB_PREFIX), size, task)
    else:
        path, beside = Path(name), {}
    proto, digest = files.load(path)
    if proto.producer_name == BUNDLE_PRODUCER and task != "tensor":
        raise ModelError(
            f"{name} is a graph from a bundle, and is only right with that bundle's recipe."
            " Give the bundle's folder to run it, or the original model to convert again."
        )
    if beside:
        digest = sha256(f"{digest}{beside}".encode())
    metadata = beside | {entry.key: entry.value for entry in proto.metadata_props}
    try:
        for tensor in proto.graph.initializer:
            onnx.numpy_helper.to_array(tensor)  # fails where the bytes do not fill the shape
        modernise.refuse_integer_operators(proto)
        proto = _tidied(proto)
        proto, plugin_iou = modernise.without_nms_plugin(proto) if task == "detect" else (proto, None)
        modernise.widen_to_fp32(proto)
        inputs, raised = () if task == "tensor" else image_inputs(proto), modernise.raise_opset(proto)
    except (ValueError, TypeError) as error:
        raise ModelError(f"{name} is not a valid ONNX graph: {error}. Export the model again.") from None
    older_form = None if raised is proto else without_weights(proto)
    return SourceModel(name, raised, digest, metadata, inputs, plugin_iou, older_form)


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """In running order, without dead nodes, and with no weight listed as an input."""
    model.ir_version = max(model.ir_version, 4)  # before 4, an initializer had to be an input
    if not _in_running_order(model.graph):
        model = ir.to_proto(common.TopologicalSortPass()(ir.from_proto(model)).model)
    graph = model.graph
    nodes = needed(graph.node, [output.name for output in graph.output])
    fed = {name for node in nodes for name in reads(node)} - {tensor.name for tensor in graph.initializer}
    return with_graph(model, nodes, [value for value in graph.input if value.name in fed], graph.output)


def _in_running_order(graph: onnx.GraphProto) -> bool:
    position = {name: index for index, node in enumerate(graph.node) for name in node.output}
    return all(position.get(name, -1) < index for index, node in enumerate(graph.node) for name in reads(node))
