"""Verdicts where a check could pass without having looked, or fail by chance."""

import numpy as np
import pytest

import edgekit
from edgekit import sample
from edgekit.compare.comparison import Check, Comparison
from edgekit.errors import InferenceError
from edgekit.runtime import loading
from edgekit.tasks.detection import detection_task
from tests.backends.variants import toy_with
from tests.compare.engines import failed_checks, right_engine, verdict_on
from tests.support import task_toys as toys
from tests.support.cli import run_cli


@pytest.fixture(scope="module")
def labeller(tmp_path_factory):
    """Its inputs come near no tie, so every simulated rounding gives the very same labels."""
    folder = tmp_path_factory.mktemp("labeller")
    model = toys.graph("(float[1,300,3] x) => (int64[1,300] label) { label = ArgMax<axis=2, keepdims=0>(x) }")
    return edgekit.convert(toys.saved(model, folder / "m.onnx"), folder / "b", "fp32", task="tensor", build=False)


@pytest.mark.parametrize(("changed", "failed"), [(1, set()), (3, set()), (6, {"outputs"})])
def test_rounding_may_change_a_few_whole_numbers_and_no_more(labeller, changed, failed):
    def change(outputs):
        outputs["label"][:, :changed] = (outputs["label"][:, :changed] + 1) % 3

    assert failed_checks(verdict_on(labeller, on_outputs=change)) == failed


def test_a_sparse_mask_that_comes_out_empty_fails(tmp_path):
    model = toys.graph("(float[1,2000] x) => (bool[1,2000] y) { y = Greater(x, level) }", level=0.995)
    bundle = edgekit.convert(toys.saved(model, tmp_path / "m.onnx"), tmp_path / "b", "fp32", task="tensor", build=False)
    assert failed_checks(verdict_on(bundle, on_outputs=lambda outputs: outputs["y"].fill(False))) == {"outputs"}


def test_nan_fails_an_output_of_whole_numbers(tmp_path):
    model = toys.graph("(float[1,300] x) => (float[1,300] y) { y = Round(x) }")
    bundle = edgekit.convert(toys.saved(model, tmp_path / "m.onnx"), tmp_path / "b", "fp32", task="tensor", build=False)
    report = verdict_on(bundle, on_outputs=lambda outputs: outputs["y"][:, :1].fill(np.nan))
    assert "NaN" in report["checks"][0]["text"]


def test_a_failure_in_decoding_is_no_pass(tmp_path, monkeypatch):
    def fail(*arguments):
        raise InferenceError("CUDA failed: too many resources requested for launch.")

    bundle = edgekit.convert(sample.MODEL, tmp_path / "b", "fp32", build=False)
    monkeypatch.setattr(detection_task, "postprocess", fail)
    code, _, err = run_cli("verify", bundle.path, "--device", "cpu")
    assert (code, "FAIL: CUDA failed" in err) == (1, True)


@pytest.fixture(scope="module", params=["fp16", "int8"])
def with_own_decoding(request, tmp_path_factory):
    """Its one output has boxes in pixels beside scores below 1, which hardly add to its spread."""

    def decode(outputs):
        table = np.squeeze(*outputs.values()).T
        return np.hstack([table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2]), table[:, 4:]

    folder = tmp_path_factory.mktemp("decoded")
    scenes = sample.save_scenes(tmp_path_factory.mktemp("scenes"), count=12)
    return edgekit.convert(sample.MODEL, folder / "b", request.param, scenes, max_drop=50, decode=decode, build=False)


def test_capped_scores_fail_with_a_decode_function_too(with_own_decoding):
    def cap(outputs):
        for table in outputs.values():
            table[:, 4:] = np.minimum(table[:, 4:], 0.23)

    assert not verdict_on(with_own_decoding, on_outputs=cap)["passed"]
    is_int8 = with_own_decoding.manifest.graphs[0].precision == "int8"
    for kind in ["Q/DQ in FP16", "Q/DQ in TF32"] if is_int8 else ["TF32", "FP16 accumulation"]:
        assert verdict_on(with_own_decoding, *right_engine(with_own_decoding, kind))["passed"]


def test_a_wrong_fallback_engine_is_not_offered_for_acceptance(orin, tmp_path, monkeypatch):
    bundle = toy_with(tmp_path / "toy", "fp16")
    orin.set(faults={"fp16": "refused"})
    run_cli("build", bundle.path)
    assert "Add --allow-fallback" in run_cli("verify", bundle.path).err
    monkeypatch.setattr(loading, "run_self_test", lambda *_: Comparison([Check("outputs", False, "wrong")], 1, 1))
    code, _, err = run_cli("verify", bundle.path)
    assert (code, "Add --allow-fallback" in err, "computes something else" in err) == (1, False, True)
