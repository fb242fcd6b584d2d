"""The files around the model, by their paths in the package."""

from collections.abc import Sequence

import onnx

from edgekit.bundle import GraphVariant, ModelSpec
from edgekit.serving.model import BOXES, CLASSES, SCORES

_DEEPSTREAM_COLORS = ("rgb", "bgr", "gray")
_DEEPSTREAM_PARSERS = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"
_DEEPSTREAM_MODES = {"fp32": 0, "fp16": 2}
_NMS, _NO_CLUSTERING = 2, 4


def triton_files(name: str, model: onnx.ModelProto, spec: ModelSpec) -> dict[str, bytes]:
    """With a free batch axis Triton batches requests itself, and its shapes leave that axis out."""
    batching = not model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    lines = ['backend: "onnxruntime"', f"max_batch_size: {spec.batch if batching else 0}"]
    for side, tensors in (("input", model.graph.input), ("output", model.graph.output)):
        for tensor in tensors:
            dims = [dim.dim_value for dim in tensor.type.tensor_type.shape.dim[batching:]]
            lines.append(f'{side} {{ name: "{tensor.name}" data_type: TYPE_FP32 dims: {dims} }}')
    if batching:
        lines.append("dynamic_batching { }")
    return {
        f"{name}/config.pbtxt": _text(lines),
        f"{name}/labels.txt": _labels(spec.names),
        f"{name}/1/model.onnx": model.SerializeToString(),
    }


def deepstream_files(model: onnx.ModelProto, spec: ModelSpec, graph: GraphVariant, conf: float) -> dict[str, bytes]:
    assert spec.head
    recipe, iou = spec.recipes[0], spec.head.iou
    precision = "fp32" if graph.precision == "fp32" or graph.needs_fp32 else "fp16"
    lines = [
        "[property]",
        "gie-unique-id=1",
        "onnx-file=model.onnx",
        # DeepStream saves its engine under this name, and builds it anew at every start unless it is named here.
        f"model-engine-file=model.onnx_b{spec.batch}_gpu0_{precision}.engine",
        "labelfile-path=labels.txt",
        f"batch-size={spec.batch}",
        f"network-mode={_DEEPSTREAM_MODES[precision]}",
        "network-type=0",
        f"num-detected-classes={len(spec.names)}",
        "net-scale-factor=1",
        f"model-color-format={_DEEPSTREAM_COLORS.index(recipe.color)}",
        f"maintain-aspect-ratio={int(recipe.fit != 'stretch')}",
        f"symmetric-padding={int(recipe.fit == 'letterbox')}",
        "scaling-filter=1",
        f"output-blob-names={SCORES};{CLASSES};{BOXES}",
        "parse-bbox-func-name=NvDsInferParseCustomTfSSD",
        f"custom-lib-path={_DEEPSTREAM_PARSERS}",
        f"cluster-mode={_NO_CLUSTERING if iou is None else _NMS}",
        "",
        "[class-attrs-all]",
        f"pre-cluster-threshold={conf:g}",
        *([] if iou is None else [f"nms-iou-threshold={iou:g}"]),
    ]
    return {
        "config_infer.txt": _text(lines),
        "labels.txt": _labels(spec.names),
        "model.onnx": model.SerializeToString(),
    }


def _labels(names: Sequence[str]) -> bytes:
    """One a line. DeepStream splits a line at a semicolon and skips an empty one, which would shift the rest."""
    return _text([" ".join(name.replace(";", ",").split()) or str(index) for index, name in enumerate(names)])


def _text(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
