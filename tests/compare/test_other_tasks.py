"""The self-test of maps and of plain tensors, and on the CUDA pipeline."""

import json

import numpy as np
import pytest

import edgekit
from edgekit import graphs
from edgekit.bundle import DenseOutput, DetectionOutput, Map, ModelSpec, Recipe, TensorInput
from edgekit.compiler.network import Network
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.errors import VerificationError
from tests.backends.variants import toy_with
from tests.compare.engines import INPUT_FAULTS, failed_checks, verdict_on
from tests.support import task_toys as toys
from tests.support.cli import run_cli
from tests.support.toys import locator, toy_bundle

NETWORKS = {"segment": toys.colours, "enhance": toys.brightener, "tensor": toys.policy}


@pytest.fixture(scope="module", params=NETWORKS)
def bundle(request, tmp_path_factory):
    return toys.bundle_of(NETWORKS[request.param](), tmp_path_factory.mktemp("toy") / "b")


def test_a_right_network_passes_and_a_constant_one_fails(bundle):
    def flatten(outputs):
        for tensor in outputs.values():
            tensor[...] = tensor.mean()

    assert verdict_on(bundle)["passed"]
    assert "outputs" in failed_checks(verdict_on(bundle, on_outputs=flatten))


@pytest.mark.parametrize("fault", INPUT_FAULTS)
@pytest.mark.parametrize("task", ["segment", "enhance"])
def test_a_wrong_input_fails(tmp_path, task, fault):
    assert not verdict_on(toys.bundle_of(NETWORKS[task](), tmp_path / "b"), on_input=INPUT_FAULTS[fault])["passed"]


@pytest.mark.parametrize("task", ["segment", "tensor"])
def test_swapped_rows_fail(tmp_path, task):
    def swap(outputs):
        outputs |= {name: tensor[::-1] for name, tensor in outputs.items()}

    assert failed_checks(verdict_on(toys.bundle_of(NETWORKS[task](), tmp_path / "b"), on_outputs=swap)) == {"batch"}


@pytest.mark.parametrize("tensor_first", [True, False])
def test_a_model_of_an_image_and_a_tensor_fails_on_a_fault_in_either(tmp_path, tensor_first):
    step = 1 if tensor_first else -1
    declared = ", ".join(["float[1,1,1] gain", "float[1,3,32,32] image"][::step])
    model = toys.graph(f"({declared}) => (float[1,3,32,32] y) {{ y = Mul(image, gain) }}")
    inputs = (TensorInput("gain", (1, 1), "float32", (2, 3)), Recipe("image", 32, 32))[::step]
    spec = ModelSpec(inputs, DenseOutput((Map("y", "values", 3, 32, 32),)))
    bundle = toys.bundle_of(Network(graphs.from_proto(model), spec), tmp_path / "b")
    assert verdict_on(bundle)["passed"]
    assert not verdict_on(bundle, on_input=INPUT_FAULTS["red and blue swapped"])["passed"]
    without_gain = toys.graph(f"({declared}) => (float[1,3,32,32] y) {{ y = Identity(image) }}")
    assert not verdict_on(bundle, model=graphs.from_proto(without_gain))["passed"]


def test_a_dropped_class_of_a_class_map_is_named(tmp_path):
    report = verdict_on(toys.bundle_of(toys.colours(), tmp_path / "b"), on_outputs=lambda o: o["colour"][:, 1].fill(0))
    assert "1 of 3 classes are wrong (green)" in json.dumps(report)


def test_a_fault_that_cannot_show_is_listed_as_not_checked(tmp_path):
    model = toys.graph("(float[1,3,32,32] image) => (float[1,3,1,1] mean) { mean = GlobalAveragePool(image) }")
    spec = ModelSpec((Recipe("image", 32, 32),), DenseOutput((Map("mean", "values", 3, 1, 1),)))
    bundle = toys.bundle_of(Network(graphs.from_proto(model), spec), tmp_path / "b")
    assert verdict_on(bundle)["not_checked"][-1].endswith(": the input shifted right, the input shifted down")


def test_a_frame_that_overflows_a_variant_is_left_out():
    model = toys.graph("(float[1,3,8,8] image) => (float[1,3,8,8] inverse) { inverse = Reciprocal(image) }")
    network = Network(graphs.from_proto(model), ModelSpec((Recipe("image", 8, 8),), DetectionOutput(None)))
    black, grey = (np.full((8, 8, 3), level, np.uint8) for level in (0, 100))
    builders = [SelfTestBuilder(network.spec, frames) for frames in ([[black], [grey]], [[black]])]
    for builder in builders:
        builder.add(["model.onnx"], "float", network)
    assert [images[0].max() for images in builders[0].build().images] == [100]
    with pytest.raises(VerificationError, match="NaN or infinite"):
        builders[1].build()


def test_reload_passes_with_the_applications_own_limits_and_decoding(tmp_path):
    bundle = toy_bundle(tmp_path / "toy")
    for options in ({"conf": 0.99, "max_det": 1}, {"decode": lambda outputs: (np.zeros((0, 4)), np.zeros((0, 3)))}):
        with edgekit.Detector(bundle, device="cpu", **options) as detector:
            detector.reload(bundle.path)
            assert detector.failure is None


def test_verify_fails_a_fallback_engine_unless_it_is_allowed(orin, tmp_path):
    bundle = toy_with(tmp_path / "toy", "fp16", network=locator(batch=3, free_batch=True))
    orin.set(faults={"fp16": "refused"})
    assert run_cli("build", bundle.path, "--allow-fallback").code == 0
    code, out, err = run_cli("verify", bundle.path)
    assert (code, out) == (1, "FAIL: the engine is a fallback, built from model.onnx (FP32, cuda)\n")
    assert "fp16.onnx failed to build" in err
    code, out, _ = run_cli("verify", bundle.path, "--allow-fallback", "--json")
    report = json.loads(out)
    assert (code, report["verdict"], report["device"], len(report["fallback"])) == (0, "PASS", "cuda", 1)
    assert "every row of a batch of 3 matches" in out
