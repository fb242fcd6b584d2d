"""Verdicts where a check could pass without having looked, or fail by chance."""

import numpy as np
import pytest

import edgekit
from edgekit import sample
from edgekit.errors import InferenceError
from edgekit.runtime.cpu import results
from tests.dense import toys
from tests.selftest.engines import failed_checks, verdict_on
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
    monkeypatch.setattr(results, "postprocess", fail)
    code, _, err = run_cli("verify", bundle.path, "--device", "cpu")
    assert (code, "FAIL: CUDA failed" in err) == (1, True)
