"""Small graphs for the INT8 tests, and the rules that every Q/DQ graph must follow."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from edgekit import graphs
from edgekit.bundle import DetectionOutput, ModelSpec, Recipe
from edgekit.compiler.int8.calibrator import Calibrator
from edgekit.compiler.int8.gptq import solve_weights
from edgekit.compiler.int8.qdq import find_groups, with_qdq
from edgekit.compiler.int8.scales import least_squares
from edgekit.compiler.int8.weighted_layers import FloatGraph
from edgekit.compiler.network import Network
from edgekit.progress import silent
from edgekit.sample import scene

SIDE = 32


def network(body, decode=None, inputs=("x",), functions="", **constants):
    """Build a network that ends in y, with nodes named by output. A tuple stands for random weights of that shape."""
    declared = ", ".join(f"float[1,3,{SIDE},{SIDE}] {name}" for name in inputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17, "own": 1]> toy ({declared}) => (float[] y) {{ {body} }} {functions}'
    )
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.normal(0, np.prod(value[1:]) ** -0.5, value) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, name)
        )
    for node in model.graph.node:
        node.name = node.output[0]
    recipes = tuple(Recipe(name, SIDE, SIDE, "stretch") for name in inputs)
    spec = ModelSpec(recipes, DetectionOutput(None, ("thing",)))
    return Network(graphs.from_proto(onnx.shape_inference.infer_shapes(model)), spec, decode)


def samples(count, inputs=1, first=0):
    return [[scene(seed + 999 * one, 160, 96).image for one in range(inputs)] for seed in range(first, first + count)]


def calibrator_for(graph):
    return Calibrator(graph, samples(8, len(graph.network.spec.recipes)), silent)


def calibrated(source):
    """Return the float graph, and each group's parameters with no gains or shift, from generated scenes."""
    graph = FloatGraph(source)
    groups, calibrator = find_groups(graph), calibrator_for(graph)
    axes = {skip: 1 for group in groups for skip in group.skips.values()}
    histograms = calibrator.histograms(axes | {layer.input: layer.input_axis for layer in graph.layers}, "Measuring")
    return graph, solve_weights(calibrator, [least_squares(group, histograms) for group in groups])


def all_in_int8(source):
    return with_qdq(*calibrated(source))


def error(source, other):
    """Return the error on scenes that were not calibrated on, as a share of the output's spread."""
    unseen = samples(4, len(source.spec.recipes), first=50)
    ours, theirs = (np.stack([one.run(images)["y"] for images in unseen]) for one in (source, other))
    return np.sqrt(np.mean(np.square(ours - theirs))) / ours.std()


def tensors_of(model):
    return ir.convenience.create_value_mapping(model.graph)


def input_scale(tensor):
    """Return None unless the tensor is dequantized."""
    return graphs.operand(tensor.producer(), 1) if graphs.is_op(tensor.producer(), "DequantizeLinear") else None


def output_scale(tensor):
    """Return None unless the tensor is only quantized."""
    readers = tensor.consumers()
    return graphs.operand(readers[0], 1) if [one.op_type for one in readers] == ["QuantizeLinear"] else None


def int8_layers(model):
    layers = [node for node in model.graph if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm")]
    return [node for node in layers if input_scale(node.inputs[1]) is not None]


def assert_placement_rules(model):
    onnx.checker.check_model(graphs.serialize(model), full_check=True)
    for node in model.graph:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = map(graphs.constant, node.inputs[1:])
            assert zero.dtype == np.int8
            assert not zero.any()
            assert (scale >= np.finfo(np.float16).tiny).all()
            assert "axis" in node.attributes
            assert scale.ndim == node.inputs[0].is_initializer()
        elif node.op_type in ("Concat", "MaxPool", "Resize") and input_scale(node.inputs[0]) is not None:
            data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
            assert len({float(scale) for scale in (*map(input_scale, data), output_scale(node.outputs[0]))}) == 1
        elif node.op_type == "Sigmoid":
            assert input_scale(node.inputs[0]) is None
    for node in int8_layers(model):
        axis = 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1
        assert node.inputs[1].producer().attributes.get_int("axis") == axis
        assert input_scale(node.inputs[0]) is not None
        assert all(graphs.constant(bias).dtype.kind == "f" for bias in node.inputs[2:])
