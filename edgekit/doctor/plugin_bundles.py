"""For each plugin, a bundle of that layer alone, whose self-test compares it with its standard-op body."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgekit.bundle import Bundle, DetectionOutput, Manifest, ModelSpec, Recipe, publishing, sha256, write_bundle
from edgekit.compiler.bundle_builder import BundleBuilder
from edgekit.compiler.network import Network
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.compiler.synthetic import generated_samples
from edgekit.layers.functions import LAYERS, attach
from edgekit.layers.functions.attention import point_maps

_RECIPE = Recipe("image", 16, 16, "stretch")

# Each input's shape, and the attributes. The first input is the image's 768 values; the others are random constants.
EXAMPLES: dict[str, tuple[list[tuple[int, ...]], dict[str, Any]]] = {
    "AffineSample": ([(1, 3, 16, 16), (1, 2, 3)], {"align_corners": 0, "padding_mode": "zeros"}),
    "DeformableAttention": ([(1, 48, 2, 8), (1, 5, 2, 4, 2), (1, 5, 2, 4)], point_maps([(6, 8)], [4])),
    "DySample": ([(1, 12, 8, 8), (1, 32, 8, 8)], {"scale": 2, "groups": 4}),
    "InverseRealFft2": ([(1, 6, 16, 8)], {"power": 0.5, "odd_width": 1}),
    "RealFft2": ([(1, 3, 16, 16)], {"power": 0.5}),
    "SelectiveScan": ([(1, 8, 96), (1, 8, 96), (8, 4), (1, 2, 4, 96), (1, 2, 4, 96), (8,), (8,)], {"softplus": 1}),
    "SelectiveScan2d": ([(1, 3, 16, 16), (1, 12, 16, 16), (12, 4), *[(1, 16, 16, 16)] * 2, (12,), (12,)], {}),
}


def plugin_bundle(name: str, output: Path) -> Bundle:
    network = _network(name)
    contents = BundleBuilder(SelfTestBuilder(network.spec, generated_samples(1)), {})
    contents.add("fp32", "fp32", network, cpu=True)
    contents.add_self_test()
    with publishing(output) as draft:
        write_bundle(draft, Manifest(network.spec, tuple(contents.graphs), sha256(name.encode())), contents.files)
    return Bundle.open(output)


def _network(name: str) -> Network:
    layer, ((first, *others), attributes), random = LAYERS[name], EXAMPLES[name], np.random.default_rng(0)
    constants = {"shape": np.array(first), "flat": np.array([1, -1])}
    for tensor, shape in zip(layer.inputs[1:], others, strict=True):
        # A scan's state must decay, and its rates are the only inputs of two axes.
        constants[tensor] = random.random(shape, np.float32) * (-1 if len(shape) == 2 else 1)
    nodes = [
        helper.make_node("Reshape", ["image", "shape"], layer.inputs[:1]),
        helper.make_node(
            name, layer.inputs, ["result"], domain=layer.namespace, **attributes, **layer.plugin_attributes
        ),
        helper.make_node("Reshape", ["result", "flat"], ["output"]),
    ]
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, *_RECIPE.shape))],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, (1, None))],
        [numpy_helper.from_array(array, tensor) for tensor, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    attach(model, [layer])
    return Network(model, ModelSpec((_RECIPE,), DetectionOutput(None)))
