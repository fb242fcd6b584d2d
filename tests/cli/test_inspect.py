"""`edgekit inspect`, and the operators that it and `convert` warn of."""

import json
import re

import onnx
import pytest

from edgekit import sample
from edgekit.compiler.operators import find_blockers
from tests.support.cli import run_cli
from tests.support.nets import altered_sample, detector, weights


@pytest.fixture(scope="module")
def blocked(tmp_path_factory):
    nodes = """
        a = vendor.Mystery(before)
        b = vendor.Mystery(a)
        c = Det(b)
        after = Unique(c)"""
    return altered_sample(tmp_path_factory.mktemp("blocked") / "m.onnx", nodes)


def test_a_bundle_takes_no_recipe_options(sample_bundle):
    code, _, err = run_cli("inspect", sample_bundle.path, "--color", "bgr")
    assert (code, "fixed by convert" in err) == (1, True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("diverged", "before any change is made.*NaN"),
        ("short weights", "not a valid ONNX graph"),
        ("new opset", "upgrade onnxruntime"),
        ("new format", "upgrade onnxruntime"),
    ],
)
def test_a_model_that_cannot_run_gets_the_cause(fault, cause, tmp_path):
    model = onnx.load(sample.MODEL)
    first = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    if fault == "diverged":
        first.raw_data = b"\xff" * len(first.raw_data)
    elif fault == "short weights":
        first.raw_data = first.raw_data[:8]
    elif fault == "new opset":
        model.opset_import[0].version = 99
    else:
        model.ir_version = 99
    onnx.save(model, tmp_path / "m.onnx")
    code, _, err = run_cli("inspect", tmp_path / "m.onnx")
    assert code == 1
    assert re.search(cause, err), err


def test_a_source_and_its_bundle_are_described_alike(sample_bundle):
    code, out, err = run_cli("inspect", sample.MODEL, "--json")
    assert code == 0, err
    source, bundle = json.loads(out), json.loads(run_cli("inspect", sample_bundle.path, "--json").out)
    assert source["spec"] == bundle["spec"]
    assert source["spec"]["output"]["names"] == list(sample.NAMES)
    assert source["spec"]["origins"]["color"] == "read"
    assert bundle["multiply_adds"] == pytest.approx(source["multiply_adds"], rel=0.02)
    assert source["blockers"] == []
    text = run_cli("inspect", sample_bundle.path).out
    for shown in (
        "YOLOv8",
        "RGB (read)",
        "std 255,255,255",
        "model.onnx: FP16 for the GPU",
        "nothing is known to stop",
    ):
        assert shown in text


def test_arithmetic_and_fp16_risks_are_measured(tmp_path):
    nodes = "large = Mul(before, gain)\n mixed = Conv(large, mix)\n after = Tanh(mixed)"
    plain = json.loads(run_cli("inspect", sample.MODEL, "--json").out)
    source = altered_sample(tmp_path / "m.onnx", nodes, gain=1e6, mix=weights(8, 8, 1, 1))
    found = json.loads(run_cli("inspect", source, "--json").out)
    assert found["multiply_adds"] - plain["multiply_adds"] == 8 * 8 * 160 * 160
    assert plain["fp16_risks"] == {}
    assert any(cause.startswith("reaches") for cause in found["fp16_risks"].values())


def test_all_blockers_are_listed_at_once_though_the_head_is_unknown(blocked, tmp_path):
    for command in (["inspect", blocked], ["convert", blocked, "-o", tmp_path / "b"]):
        code, out, err = run_cli(*command)
        assert code == 1
        for line in ("Mystery x2: it is not a standard operator", "Det: ", "Unique: ", "Use a mask or a top-k"):
            assert line in out + err
    assert len(json.loads(run_cli("inspect", blocked, "--json").out)["blockers"]) == 3


def test_a_model_that_cannot_be_read_as_a_detector_still_has_its_blockers_listed(data):
    code, out, err = run_cli("inspect", data / "models/yolov8n-ort-int8.onnx")
    assert code == 1
    assert "ConvInteger x64" in out
    assert "already quantized" in err


@pytest.mark.parametrize(
    ("body", "opset", "blocked_on"),
    [
        ("y = DFT(x)", 17, ["6.1", "7.2"]),
        ("y = RMSNormalization(x, x)", 23, ["6.1"]),
        ('y = GridSample<mode="cubic">(x, x)', 20, ["6.1", "7.2", "7.2.2"]),
        ("y, i = TopK(x, many)", 17, ["6.1", "7.2", "7.2.2"]),
        ("y, i = TopK(x, few)", 17, []),
        ("y = Relu(x)", 23, []),
    ],
)
def test_blockers_depend_on_the_jetpack(body, opset, blocked_on):
    model = detector(body, opset=opset, many=[4000], few=[8]).model
    assert [jetpack for jetpack in ("6.1", "7.2", "7.2.2") if find_blockers(model, jetpack)] == blocked_on


def test_an_unsupported_jetpack_is_refused():
    code, _, err = run_cli("inspect", sample.MODEL, "--jetpack", "6.0")
    assert code == 1
    assert "Use 6.1, 6.2, 7.2 or 7.2.2" in err
