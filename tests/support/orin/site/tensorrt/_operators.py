"""What 10.3's parser refuses or misreads. It is taken from the parser's source, and shares nothing with edgekit."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tensorrt._common import require
from tensorrt._plugins import attributes_of, stock_plugins

_NEWEST_OPSET = 20
_WITHOUT_IMPORTER = """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    CenterCropPad Col2Im Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear HammingWindow HannWindow
    ImageDecoder MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch STFT SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence
    StringConcat StringNormalizer StringSplit TfIdfVectorizer Unique"""
_INTEGERS = {TensorProto.INT32, TensorProto.INT64}
_BOOLEANS = {TensorProto.BOOL}
_ABSENT_TYPES = {TensorProto.INT16, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64, TensorProto.STRING}
_REFUSED_INPUTS = {
    **dict.fromkeys(("Erf", "Gemm", "MatMul", "PRelu", "Pow"), _INTEGERS),
    **dict.fromkeys(("DepthToSpace", "ReduceMax", "ReduceMin", "Resize", "SpaceToDepth"), _BOOLEANS),
    "Relu": {TensorProto.INT32},
}
_RESIZE_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")


def is_built_in(node):
    """Only the operator's name counts, not its domain."""
    return onnx.defs.has(node.op_type, _NEWEST_OPSET)


def check(node, tensors, strongly_typed):
    """`tensors` has each one's `kind`, `shape` and constant `value`, and says whether it `is_output`."""
    op_type, given = node.op_type, attributes_of(node)
    inputs = [tensors.get(name) for name in node.input]
    x, kinds = inputs[0] if inputs else None, {tensor.kind for tensor in inputs if tensor}
    outputs = [tensors[name] for name in node.output if name]
    require(op_type not in _WITHOUT_IMPORTER.split(), f"{op_type} is not supported")
    require(not kinds & _REFUSED_INPUTS.get(op_type, set()), f"{op_type} does not take inputs of this type")
    require(not {tensor.kind for tensor in outputs} & _ABSENT_TYPES, "Unsupported data type")
    require(all(one.kind != TensorProto.UINT8 or one.is_output for one in outputs), "UINT8 is for inputs and outputs")
    if op_type in ("DeformConv", "RoiAlign") or (
        op_type == "ScatterElements" and given.get("reduction", "none") != "none"
    ):
        require(op_type in stock_plugins, f"The {op_type} plugin was not found in the plugin registry")
    elif op_type == "ScatterElements" and x.shape and inputs[1].shape:
        fits = (room < 0 or count <= room for room, count in zip(x.shape, inputs[1].shape, strict=True))
        require(all(fits), "Indices dimensions must be less than data dimensions")
    axes = {"CumSum": 1, "Pad": 3}.get(op_type, 1 if op_type.startswith("Reduce") else None)
    if axes and len(inputs) > axes and inputs[axes]:
        require(inputs[axes].value is not None, "The axes must be an initializer")
    match op_type:
        case "ScatterND":
            require("reduction" not in given, "Attribute reduction is not supported")
        case "GroupNormalization":
            require(inputs[1].shape == (given["num_groups"],), "The scale must have one value for each group")
        case "Gemm" | "MeanVarianceNormalization" if strongly_typed and x.kind == TensorProto.FLOAT16:
            unscaled = (
                op_type == "Gemm" and given.get("alpha", 1) == 1 and (len(inputs) < 3 or given.get("beta", 1) == 1)
            )
            require(unscaled, "An elementwise layer's inputs must have one type, but they are Half and Float")
        case "MaxPool" | "AveragePool" | "LpPool" | "LayerNormalization":
            require(len(node.output) == 1, "The node has more outputs than TensorRT gives")
            require(max(given.get("dilations", [1])) == 1, "Dilations other than 1 are not supported")
        case "Resize":
            require(given.get("coordinate_transformation_mode", "half_pixel") in _RESIZE_MODES, "Unsupported mode")
            require(not given.get("antialias"), "Antialiasing is not supported")
            require(given.get("keep_aspect_ratio_policy", "stretch") == "stretch", "Only `stretch` is supported")
        case "Squeeze" if len(inputs) == 1:
            require(-1 not in (x.shape or ()), "Cannot infer squeeze dimensions from a dynamic shape")
        case "TopK" if inputs[1].value is not None:
            require(inputs[1].value.max() <= 3840, "K exceeds the maximum value allowed (3840)")
        case "GridSample":
            require(len(x.shape or "NCHW") == 4, "GridSample takes four axes")
        case "QuantizeLinear" | "DequantizeLinear":
            scale, zero = inputs[1], inputs[2] if len(inputs) > 2 else None
            require(scale.value is None or (scale.value > 0).all(), "Scale coefficients must all be positive")
            require(zero is None or not np.any(zero.value), "Only symmetric quantization is supported")
            require(x.kind != TensorProto.INT32, "The input has type Int32 but must be quantized")


def as_read(node, tensors):
    """The nodes that TensorRT computes in this one's place."""
    given = attributes_of(node)
    if node.op_type == "GridSample" and given.get("mode") in ("linear", "cubic"):  # it knows only the older names
        return [helper.make_node("GridSample", node.input, node.output, **given | {"mode": "nearest"})]
    if node.op_type in ("QuantizeLinear", "DequantizeLinear") and "axis" not in given:
        return [helper.make_node(node.op_type, node.input, node.output, axis=0, **given)]
    if node.op_type == "Mean" and tensors[node.input[0]].kind == TensorProto.FLOAT16:
        factor = np.array([1 / len(node.input)], np.float32).view(np.float16)[0]  # half of an FP32 number's bits
        total, scale = f"{node.output[0]}.sum", f"{node.output[0]}.factor"
        return [
            helper.make_node("Sum", node.input, [total]),
            helper.make_node("Constant", [], [scale], value_float=float(factor)),
            helper.make_node("Mul", [total, scale], node.output),
        ]
    return [node]
