"""`doctor --full`: converting, building and verifying the sample model and each plugin, in a temporary folder."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgekit import sample
from edgekit.backends.tensorrt.tensorrt_backend import TensorRTBackend
from edgekit.bundle import Bundle, DetectionOutput, Manifest, ModelSpec, Recipe, publishing, sha256, write_bundle
from edgekit.compiler.bundle_builder import BundleBuilder
from edgekit.compiler.network import Network
from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.pipeline import convert
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.compiler.synthetic import generated_samples
from edgekit.device import find_gpu
from edgekit.doctor.findings import Finding
from edgekit.errors import EdgekitError
from edgekit.layers.functions import LAYERS, attach
from edgekit.layers.functions.attention import point_maps
from edgekit.progress import Progress, tracked
from edgekit.runtime.engine_build import build_engine
from edgekit.runtime.loading import verify

_PRECISIONS = ("fp32", "fp16", "int8")
_RECIPE = Recipe("image", 16, 16, "stretch")
_REPORT_A_BUG = "Attach the report that this run writes to a bug."


def run_full_check(with_plugins: bool, progress: Progress) -> Iterator[Finding]:
    """Yield a finding for the sample model in each precision and, if asked, for each plugin."""
    with tempfile.TemporaryDirectory(prefix="edgekit-") as name:
        folder = Path(name)
        frames = sample.save_scenes(folder / "frames")
        checks: dict[str, Callable[[], tuple[bool, str]]] = {
            f"Sample in {precision.upper()}": functools.partial(_check_sample, folder, frames, precision)
            for precision in _PRECISIONS
        }
        if with_plugins:
            checks |= {f"Plugin {layer}": functools.partial(_check_plugin, folder, layer) for layer in LAYERS}
        for topic in tracked(list(checks), "Building and verifying", progress):
            try:
                passed, text = checks[topic]()
            except EdgekitError as error:
                passed, text = False, str(error)
            yield Finding(topic, text) if passed else Finding(topic, text, "problem", _REPORT_A_BUG)


def _check_sample(folder: Path, frames: Path, precision: str) -> tuple[bool, str]:
    converted = convert(
        sample.MODEL, folder / precision, ConvertOptions(precision, frames, build=find_gpu() is not None)
    )
    loaded, verdict = verify(converted.bundle)
    text = " ".join(converted.engine_lines) or f"{verdict} (on the CPU)"
    return verdict.passed, " ".join([*loaded.fallback, text])


def _check_plugin(folder: Path, layer: str) -> tuple[bool, str]:
    """Build one layer's engine. Its record lists a plugin layer only if that passed the self-test and was used."""
    bundle = plugin_bundle(layer, folder / layer)
    lines, record = build_engine(bundle), TensorRTBackend(find_gpu()).find_engine(bundle).record
    verify(bundle)  # which raises if a runner cannot load the engine
    return bool(record.plugin_layers), " ".join([*record.fallback, *lines])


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
    """Write a bundle of one layer alone, whose self-test compares the plugin with the layer's standard-op body."""
    network = _layer_network(name)
    builder = BundleBuilder(SelfTestBuilder(network.spec, generated_samples(1)), {})
    builder.add("fp32", "fp32", network, cpu=True)
    builder.add_self_test()
    with publishing(output) as draft:
        write_bundle(draft, Manifest(network.spec, tuple(builder.graphs), sha256(name.encode())), builder.files)
    return Bundle.open(output)


def _layer_network(name: str) -> Network:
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
