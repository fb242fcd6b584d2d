"""Plugins are really used, and what is said of them is true. The stand-in Orin runs their kernels on the CPU."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgekit import graphs
from edgekit.backends.tensorrt.builder import Plugins
from edgekit.bundle import Bundle, publishing, write_bundle
from edgekit.doctor import full_check
from edgekit.doctor.full_check import plugin_bundle
from edgekit.errors import InputError
from edgekit.layers import LAYERS, variants
from edgekit.progress import silent
from edgekit.runtime.engine_build import build_engine
from tests.backends.running import engine_outputs
from tests.backends.tensorrt.test_fallback import add_engine
from tests.backends.variants import engine_of
from tests.layers import builds
from tests.support.cli import run_cli

# The function's input `x` is also the name of a tensor outside it.
USERS = """
    <ir_version: 9, opset_import: ["": 17, "acme": 1]>
    net (float[1,1,1,2] x) => (float[1,1,1,2] y) {
        negative = Neg(x)
        twice = acme.Twice(negative)
        y = acme.Snake<frequency=1.0, plugin_namespace="acme">(twice)
    }
    <domain: "acme", opset_import: ["": 17]>
    Twice (x) => (y) { y = Add(x, x) }
    <domain: "acme", opset_import: ["": 17]>
    Snake <frequency, plugin_namespace> (z) => (y) { wave = Sin(z) square = Mul(wave, wave) y = Add(z, square) }"""
FEED = {"x": np.array([[[[1.0, 2.0]]]])}
EXPECTED = -2 * FEED["x"] + np.sin(2 * FEED["x"]) ** 2


@pytest.fixture
def bundle(tmp_path):
    return plugin_bundle("DySample", tmp_path / "layer")


@pytest.fixture
def first_release(bundle, tmp_path):
    """Its plugin graph holds the layer's body too."""
    files = {name: bundle.read(name) for name in bundle.manifest.files}
    files["model.onnx"] = graphs.serialize(variants.attach_bodies(graphs.parse(files["model.onnx"])))
    with publishing(tmp_path / "old") as draft:
        write_bundle(draft, replace(bundle.manifest, files={}), files)
    return Bundle.open(tmp_path / "old")


def record_of(bundle):
    return engine_of(bundle).record


def test_a_users_plugin_runs_and_no_function_is_left_to_capture_a_name(orin, tmp_path):
    library, model = tmp_path / "libacme.so", onnx.parser.parse_model(USERS)
    builds.run(*builds.compile_on_cpu(builds.SOURCES / "example" / "snake.cu", tmp_path / "snake.o"))
    builds.link_with_driver([tmp_path / "snake.o"], library, "acme")
    assert not np.allclose(engine_outputs(model, FEED)["y"], EXPECTED)
    inlined = ir.to_proto(variants.without_plugins(graphs.from_proto(model)))
    np.testing.assert_allclose(engine_outputs(inlined, FEED)["y"], EXPECTED, atol=1e-5)
    assert not orin.noted("plugin")
    plugins, with_plugin = Plugins([library]), ir.to_proto(variants.with_plugins(graphs.from_proto(model)))
    np.testing.assert_allclose(engine_outputs(with_plugin, FEED, plugins=plugins)["y"], EXPECTED, atol=1e-5)
    assert (len(plugins.layers), orin.noted("plugin")[-1]["name"]) == (1, "Snake")


def test_a_layer_that_is_named_like_an_operator_is_refused():
    with pytest.raises(InputError, match="Mish is named like an ONNX operator"):
        variants.with_plugins(ir.from_onnx_text(USERS.replace("Snake", "Mish")))


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_reaches_its_plugin(orin, tmp_path, layer):
    bundle, feed = plugin_bundle(layer, tmp_path / layer), {"image": np.random.default_rng(0).random((1, 3, 16, 16))}
    with_plugin, without = (onnx.load_from_string(bundle.read(graph.file)) for graph in bundle.manifest.graphs)
    assert not with_plugin.functions
    expected = engine_outputs(without, feed)["output"]
    actual = engine_outputs(with_plugin, feed, plugins=Plugins([builds.kernels_on_cpu()]))["output"]
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    assert {call["name"] for call in orin.noted("plugin")} == {layer}


def test_without_the_library_the_engine_says_so_and_is_a_fallback_once_the_library_is_there(bundle, orin, caplog):
    assert run_cli("build", bundle.path).code == 0
    assert (record_of(bundle).graph.plugins, record_of(bundle).fallback) == ((), ())
    assert "installed without its plugin library" in caplog.text

    orin.install_plugins()
    assert record_of(bundle).fallback[0].startswith("model.onnx is preferred")
    code, out, _ = run_cli("build", bundle.path)
    assert (code, "The engine inspector lists 1 plugin layer." in out) == (0, True)
    record = record_of(bundle)
    assert (len(record.plugin_layers), record.fallback, record.warnings) == (1, (), ())


@pytest.mark.parametrize("fault", [None, "unlisted"])
def test_doctor_passes_a_plugin_only_if_the_inspector_lists_it(orin, monkeypatch, fault):
    orin.install_plugins()
    orin.set(faults={"*": fault})
    monkeypatch.setattr(full_check, "LAYERS", {"RealFft2": LAYERS["RealFft2"]})
    monkeypatch.setattr(full_check, "_PRECISIONS", ())
    [finding] = full_check.run_full_check(True, silent)
    assert (finding.status == "problem") == ("does not list the plugin layer" in finding.text) == bool(fault)


def test_on_10_3_a_bundle_of_the_first_release_runs_its_bodies_and_says_so(first_release, orin):
    orin.install_plugins()
    add_engine(first_release, first_release.manifest.graphs[0])
    assert "model.onnx runs no plugin" in record_of(first_release).fallback[0]
    code, _, err = run_cli("build", first_release.path)
    assert (code, "in place of their plugins. Convert the model again" in err) == (1, True)
    assert (record_of(first_release).graph.file, record_of(first_release).plugin_layers) == ("fp32.onnx", ())
    assert (len(orin.noted("build")), orin.noted("plugin")) == (1, [])


def test_from_10_7_a_bundle_of_the_first_release_gets_its_plugin(first_release, orin):
    orin.install_plugins()
    orin.set(version="10.16.2")
    build_engine(first_release)
    assert (len(record_of(first_release).plugin_layers), record_of(first_release).fallback) == (1, ())


def test_inspect_reads_a_bundle_whose_first_graph_has_no_bodies(bundle):
    code, out, err = run_cli("inspect", bundle.path)
    assert (code, "DySample" in out) == (0, True), err
