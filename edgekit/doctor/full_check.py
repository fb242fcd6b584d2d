"""`doctor --full`: converting, building and verifying the sample model and each plugin, in a temporary folder."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgekit import sample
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
from edgekit.layers import LAYERS, variants
from edgekit.layers.functions import Builder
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
    options = ConvertOptions(precision, frames, build=find_gpu() is not None)
    converted = convert(sample.MODEL, folder / precision, options)
    loaded, verdict = verify(converted.bundle)
    text = " ".join(converted.engine_lines) or f"{verdict} (on the CPU)"
    return verdict.passed, " ".join([*loaded.fallback, text])


def _check_plugin(folder: Path, layer: str) -> tuple[bool, str]:
    """Build one layer's engine. The variant with the plugin is kept only if it passes and the plugin is used."""
    bundle = plugin_bundle(layer, folder / layer)
    lines, (loaded, _) = build_engine(bundle), verify(bundle)
    return bool(loaded.graph.plugins), " ".join([*loaded.fallback, *lines])


def plugin_bundle(name: str, output: Path) -> Bundle:
    """Write a bundle of one layer alone, whose self-test compares the plugin with the layer's standard-op body."""
    network = _layer_network(name)
    builder = BundleBuilder(SelfTestBuilder(network.spec, generated_samples(1)))
    builder.add("fp32", "fp32", network, cpu=True)
    builder.add_self_test()
    with publishing(output) as draft:
        write_bundle(draft, Manifest(network.spec, tuple(builder.graphs), sha256(name.encode())), builder.files)
    return Bundle.open(output)


def _layer_network(name: str) -> Network:
    """Build the layer's example. Its first input is the image's values, and the others are random constants."""
    layer, op, random = LAYERS[name], Builder(), np.random.default_rng(0)
    assert layer.example
    first, *others = layer.example.shapes
    image = ir.val("image", ir.DataType.FLOAT, (1, *_RECIPE.shape))
    # A scan's state must decay, and its rates are the only inputs of two axes.
    constants = [random.random(shape, np.float32) * (-1 if len(shape) == 2 else 1) for shape in others]
    output = op.Reshape(op.call(layer, [op.Reshape(image, first), *constants], **layer.example.attributes), [1, -1])
    output.name, output.dtype, output.shape = "output", ir.DataType.FLOAT, ir.Shape([1, None])
    graph = ir.Graph([image], [output], nodes=op.nodes, opset_imports={"": 18}, name=name)
    return Network(variants.attach_bodies(ir.Model(graph, ir_version=8)), ModelSpec((_RECIPE,), DetectionOutput(None)))
