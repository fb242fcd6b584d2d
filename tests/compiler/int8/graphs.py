"""Small graphs for the INT8 tests, and the rules that every Q/DQ graph must follow."""

import numpy as np
import onnx
from onnx import numpy_helper

from edgekit.bundle import DetectionOutput, ModelSpec, Recipe
from edgekit.compiler.int8 import fitting
from edgekit.compiler.int8.frames import Frames
from edgekit.compiler.int8.layers import find_layers
from edgekit.compiler.int8.placement import place
from edgekit.compiler.int8.qdq import network_with
from edgekit.compiler.int8.ranges import least_squares
from edgekit.compiler.int8.topology import Topology, attribute
from edgekit.compiler.network import Network
from edgekit.progress import silent
from edgekit.sample import scene

SIDE = 32


def network(body, decode=None, inputs=("x",), functions="", **constants):
    """From the inputs to y. A constant given as a tuple is random weights of that shape. Nodes are named by output."""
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
    return Network(
        onnx.shape_inference.infer_shapes(model), ModelSpec(recipes, DetectionOutput(None, ("thing",))), decode
    )


def samples(count, inputs=1, first=0):
    return [[scene(seed + 999 * one, 160, 96).image for one in range(inputs)] for seed in range(first, first + count)]


def fitted(source, choose=least_squares):
    """The topology, and every group fitted on generated scenes."""
    topology = Topology(source)
    groups = place(topology, find_layers(topology))
    frames = Frames(topology, samples(8, len(source.spec.recipes)), 0.25, silent)
    histograms = fitting.measure_ranges(frames, range(8), groups)
    return topology, fitting.fit(frames, range(8), [(group, choose(group, histograms)) for group in groups])


def all_in_int8(source):
    return network_with(*fitted(source))


def error(source, other):
    """On scenes that were not fitted on, as a share of the output's spread."""
    unseen = samples(4, len(source.spec.recipes), first=50)
    ours, theirs = (np.stack([one.run(images)["y"] for images in unseen]) for one in (source, other))
    return np.sqrt(np.mean(np.square(ours - theirs))) / ours.std()


class Wiring:
    def __init__(self, model):
        self.model = model
        self.nodes = {node.name: node for node in model.graph.node}
        self.producer = {name: node for node in model.graph.node for name in node.output}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def readers(self, tensor):
        return [node for node in self.model.graph.node if tensor in node.input]

    def scale(self, tensor):
        """None unless the tensor is dequantized."""
        node = self.producer.get(tensor)
        return self.constants[node.input[1]] if node and node.op_type == "DequantizeLinear" else None

    def output_scale(self, tensor):
        """None unless the tensor is only quantized."""
        readers = self.readers(tensor)
        return self.constants[readers[0].input[1]] if [one.op_type for one in readers] == ["QuantizeLinear"] else None

    def int8_layers(self):
        layers = [node for node in self.nodes.values() if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm")]
        return [node for node in layers if self.scale(node.input[1]) is not None]

    def assert_placement_rules(self):
        onnx.checker.check_model(self.model, full_check=True)
        for node in self.nodes.values():
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                scale, zero = (self.constants[name] for name in node.input[1:])
                assert zero.dtype == np.int8
                assert not zero.any()
                assert (scale >= np.finfo(np.float16).tiny).all()
                assert attribute(node, "axis", None) is not None
                assert scale.ndim == (node.input[0] in self.constants)
            elif node.op_type in ("Concat", "MaxPool", "Resize") and self.scale(node.input[0]) is not None:
                data = node.input if node.op_type == "Concat" else node.input[:1]
                assert len({float(scale) for scale in (*map(self.scale, data), self.output_scale(node.output[0]))}) == 1
            elif node.op_type == "Sigmoid":
                assert self.scale(node.input[0]) is None
        for node in self.int8_layers():
            axis = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
            assert attribute(self.producer[node.input[1]], "axis", None) == axis
            assert self.scale(node.input[0]) is not None
            assert all(self.constants[bias].dtype.kind == "f" for bias in node.input[2:])
