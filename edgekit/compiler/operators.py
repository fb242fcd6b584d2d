"""What each JetPack's TensorRT cannot take, after NVIDIA's operator table and the source of 10.3's ONNX parser."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from edgekit import graphs
from edgekit.compiler.importer.canonical import is_integer_operator
from edgekit.errors import InputError, option
from edgekit.layers import variants

OLDEST_JETPACK = "6.1"

_TENSORRT = {"6": (10, 3), "6.1": (10, 3), "6.2": (10, 3), "7": (10, 16), "7.2": (10, 16), "7.2.2": (11, 4)}
_MOST_TOP_K = 3840
_MISSING_RESIZE_MODES = ("half_pixel_symmetric", "tf_crop_and_resize")

_REWRITTEN = "Convert rewrites it with standard operators where its sizes are fixed."
_USUALLY_REWRITTEN = "Convert rewrites it where its types and sizes are known."
_EXPORT_WITHOUT = "Export the model without it."
_FIXES = {
    "AffineGrid DFT": _REWRITTEN,
    "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor": "Use arithmetic or logical operators, and export again.",
    "BlackmanWindow HammingWindow HannWindow MelWeightMatrix": "Compute it once, as a buffer, and export again.",
    "CenterCropPad": "Use slicing or padding, and export again.",
    "Col2Im": "Replace the fold with a transposed convolution or a pixel shuffle, and export again.",
    "Compress Unique": "Its output's size depends on the data. Use a mask or a top-k, and export again.",
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength"
    " SequenceMap SplitToSequence": "Export with fixed sizes, so that lists of tensors become single tensors.",
    "MaxRoiPool": "Use RoiAlign, and export again.",
    "MaxUnpool": "Use nearest-neighbour upsampling or a scatter, and export again.",
    "Bernoulli Multinomial NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": "Export the model in evaluation mode.",
    "Det ImageDecoder Optional OptionalGetElement OptionalHasElement RegexFullMatch STFT StringConcat StringNormalizer"
    " StringSplit TfIdfVectorizer": _EXPORT_WITHOUT,
}
_UNSUPPORTED = {op_type: fix for op_types, fix in _FIXES.items() for op_type in op_types.split()}

_Type = ir.DataType
_TYPES = {_Type.FLOAT, _Type.FLOAT16, _Type.BFLOAT16, _Type.DOUBLE, _Type.BOOL}
_TYPES |= {_Type.INT64, _Type.INT32, _Type.INT8, _Type.UINT8, _Type.INT4, _Type.FLOAT8E4M3FN}
_FLOAT_ONLY = ("Gemm", "MatMul", "PRelu", "Pow", "Relu", "Erf")
_NO_BOOLEANS = ("DepthToSpace", "SpaceToDepth", "GridSample", "Resize", "ReduceMax", "ReduceMin")
_CONSTANT_AXES = {"CumSum": 1, "Pad": 3}  # which input holds the axes; for a reduction it is input 1


@dataclass(frozen=True)
class Blocker:
    """An operator that TensorRT cannot take, how often it occurs, and what to do about it."""

    operator: str
    count: int
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.operator}{f' x{self.count}' * (self.count > 1)}: {self.cause}. {self.fix}"


def tensorrt_of(jetpack: str) -> tuple[int, int]:
    """Return the version of TensorRT that a JetPack release has."""
    for release in (jetpack, jetpack.rpartition(".")[0]):
        if release in _TENSORRT and (release == jetpack or "." in release):
            return _TENSORRT[release]
    raise InputError(f"JetPack {jetpack!r} is not one that edgekit supports. Use 6.1, 6.2, 7.2 or 7.2.2.")


def find_blockers(model: ir.Model, jetpack: str = OLDEST_JETPACK) -> list[Blocker]:
    """List what this JetPack's TensorRT cannot take, in branches, loops and functions too."""
    version, opset = tensorrt_of(jetpack), graphs.opset_of(model)
    graph = graphs.edit(variants.without_plugins(model)).graph
    found = Counter((node.op_type, *why) for node in graph.all_nodes() if (why := _refusal(node, version, opset)))
    return [Blocker(operator, count, cause, fix) for (operator, cause, fix), count in sorted(found.items())]


def listed(blockers: Sequence[Blocker]) -> str:
    """Return a message with a line for each blocker."""
    return "\n  ".join([f"TensorRT on JetPack {OLDEST_JETPACK} cannot take these operators:", *map(str, blockers)])


def is_too_new(op_type: str, opset: int, newest: int = 20) -> bool:
    """Tell whether an operator first appeared after the newest opset that TensorRT knows."""
    return opset > newest and onnx.defs.has(op_type, opset) and not onnx.defs.has(op_type, newest)


def _refusal(node: ir.Node, version: tuple[int, int], opset: int) -> tuple[str, str] | None:
    """Return the cause and fix if this version of TensorRT cannot take a node."""
    op_type, settings = node.op_type, graphs.attributes_of(node)
    rank = len(graphs.sizes(node.inputs[0]) or ()) if node.inputs else 0
    if node.domain or not onnx.defs.has(op_type):
        return (
            f"it is not a standard operator{f' (its domain is {node.domain})' * bool(node.domain)}",
            f"Export it as standard operators, or as an ONNX function with a library in {option('plugins')}.",
        )
    if is_integer_operator(op_type):
        return "TensorRT has no such layer", f"Convert the float model with {option('precision', 'int8')}."
    if op_type in _UNSUPPORTED and not (op_type == "DFT" and version >= (11, 2)):
        return "TensorRT has no such layer", _UNSUPPORTED[op_type]
    newest = 20 if version < (10, 16) else 24
    if is_too_new(op_type, opset, newest):
        return f"it is newer than opset {newest}", f"Export at opset {newest} or lower."
    if op_type == "GridSample" and rank > 4 and version < (11, 2):
        return "it samples a volume", "Sample each depth as an image, or use JetPack 7.2.2."
    if op_type == "GridSample" and settings.get("mode") == "linear":
        return 'TensorRT silently reads its mode "linear" as nearest', "Convert rewrites it."
    if op_type == "GridSample" and settings.get("mode") == "cubic":
        return 'TensorRT silently reads its mode "cubic" as nearest', "Export at opset 19 or lower."
    if op_type == "TopK" and (k := graphs.operand(node, 1)) is not None and k.max() > _MOST_TOP_K:
        return f"it keeps more than {_MOST_TOP_K}", "Export with a smaller top-k."
    if op_type == "Resize" and settings.get("antialias"):
        return "it is antialiased", "Export with antialias=False."
    if op_type == "Resize" and settings.get("coordinate_transformation_mode") in _MISSING_RESIZE_MODES:
        return f"it uses {settings['coordinate_transformation_mode']}", "Use half_pixel, asymmetric or align_corners."
    if op_type in ("AveragePool", "LpPool", "MaxPool") and max(settings.get("dilations", [1])) > 1:
        return "it is dilated", "Export with a dilation of 1."
    if op_type == "MaxPool" and len(node.outputs) > 1 and node.outputs[1].uses():
        return "it gives indices", "Export with return_indices=False."
    if op_type == "ScatterND" and settings.get("reduction", "none") != "none":
        return "it has a reduction", _USUALLY_REWRITTEN
    if op_type == "DeformConv" and (rank > 4 or (pads := settings.get("pads", ()))[:2] != pads[2:]) and rank != 3:
        return "it is 3-D or unevenly padded", "Pad its input first, and export again."
    return (_type_refusal(node) or _attribute_refusal(node, opset)) if version < (10, 16) else None


def _type_refusal(node: ir.Node) -> tuple[str, str] | None:
    """Return the cause and fix if TensorRT 10.3 refuses a node's types."""
    taken = {value.dtype for value in node.inputs if value is not None and value.dtype is not None}
    given = {value.dtype for value in node.outputs if value.dtype is not None}
    if lacking := sorted((taken | given) - _TYPES):
        return f"TensorRT has no {lacking[0].name} tensors", "Use INT32, INT64 or FP32, and export again."
    if any(value.dtype == _Type.UINT8 and not value.is_graph_output() for value in node.outputs):
        return "it gives UINT8 inside the graph", "Cast a UINT8 input to float first, and use BOOL for masks."
    rewritten = node.op_type in ("Pow", "Relu", "ReduceMax", "ReduceMin")
    fix = f"{'Unless convert rewrites it, cast' if rewritten else 'Cast'} them to float, and export again."
    if node.op_type in _FLOAT_ONLY and any(dtype.is_integer() for dtype in taken):
        return "it takes integers", fix
    if node.op_type in _NO_BOOLEANS and _Type.BOOL in taken:
        return "it takes booleans", fix
    return None


def _attribute_refusal(node: ir.Node, opset: int) -> tuple[str, str] | None:
    """Return the cause and fix if TensorRT 10.3 refuses a node's attributes or operands."""
    op_type, settings = node.op_type, graphs.attributes_of(node)
    sizes = [graphs.sizes(value) for value in node.inputs]
    axes = 1 if op_type.startswith("Reduce") else _CONSTANT_AXES.get(op_type)
    if axes and len(node.inputs) > axes and node.inputs[axes] and graphs.operand(node, axes) is None:
        return "its axes are computed", "Export with constant axes."
    if op_type == "Squeeze" and not any(node.inputs[1:]) and None in (sizes[0] or ()):
        return "it names no axes, and a size is free", "Give squeeze its axis, and export again."
    if op_type == "ScatterND" and "reduction" in settings:
        return "it has a reduction attribute", _USUALLY_REWRITTEN
    if op_type == "ScatterElements" and settings.get("reduction", "none") == "none":
        pairs = zip(sizes[0] or (), sizes[1] or (), strict=False)
        if any(size and count and count > size for size, count in pairs):
            return "it has more indices than places", "Leave the repeated indices out, and export again."
    if op_type == "GroupNormalization" and opset >= 21:
        return "it has a scale for each channel", _USUALLY_REWRITTEN
    if op_type == "Gemm" and (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        return "in FP16 its alpha and beta must be 1", _USUALLY_REWRITTEN
    if op_type in ("Mean", "MeanVarianceNormalization"):
        return "in FP16 the parser gives it a constant of the wrong type", _USUALLY_REWRITTEN
    if op_type == "LayerNormalization" and len(node.outputs) > 1:
        return "it gives its statistics", "Compute them with ReduceMean, and export again."
    if op_type in ("LpNormalization", "LpPool") and settings.get("p", 2) not in (1, 2):
        return "its p is neither 1 nor 2", "Use Abs, Pow and a sum, and export again."
    if op_type == "Resize" and settings.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return "it keeps the aspect ratio", "Give it its output's size, and export again."
    if op_type == "BatchNormalization" and settings.get("training_mode"):
        return "it is in training mode", "Export the model in evaluation mode."
    if op_type == "LSTM" and settings.get("input_forget"):
        return "its input and forget gates are coupled", "Export with separate gates."
    return None
