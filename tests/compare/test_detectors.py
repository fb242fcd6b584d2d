"""With none of the user's frames, the self-test fails every faulty engine and passes every right one."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

import edgekit
from edgekit import sample
from edgekit.compiler.fp16 import validation as fp16
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.errors import VerificationError
from edgekit.progress import silent
from tests.compare.engines import FAULTS, failed_checks, network_of, right_engine, verdict_on, verdict_with
from tests.support.cli import run_cli
from tests.support.converted import int8_bundle

RIGHT = ["TF32", "FP16 accumulation", "Q/DQ in FP32", "Q/DQ in FP16", "Q/DQ in TF32"]
OTHER_MODELS = [
    "yolo26n-e2e",
    "yolo26n-seg",
    "yolo11n-pose",
    "yolov5n-fp16",
    "yolox-nano",
    "picodet-s-320",
    "deimv2-atto",
]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return sample.save_scenes(tmp_path_factory.mktemp("scenes"), count=12)


@pytest.fixture(scope="module")
def int8_sample(scenes, tmp_path_factory):
    return edgekit.convert(sample.MODEL, tmp_path_factory.mktemp("int8") / "b", "int8", scenes, max_drop=5, build=False)


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    return edgekit.convert(sample.MODEL, tmp_path_factory.mktemp("batched") / "b", "fp32", batch=7, build=False)


@pytest.mark.parametrize("kind", RIGHT)
def test_an_engine_that_only_rounds_differently_passes(int8_sample, kind):
    report = verdict_on(int8_sample, *right_engine(int8_sample, kind))
    assert (report["passed"], report["not_checked"]) == (True, [])
    assert [check["name"] for check in report["checks"]] == ["detections", "outputs", "classes", "known faults"]


def test_tf32_passes_in_a_bundle_that_has_only_fp32(batched):
    assert verdict_on(batched, *right_engine(batched, "TF32"))["passed"]


@pytest.mark.parametrize("precision", ["int8", "fp16", "fp32"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_engine_fails(int8_sample, precision, fault):
    assert not verdict_with(int8_sample, fault, precision)["passed"]


def test_an_int8_engine_does_not_pass_for_a_float_one(int8_sample):
    assert not verdict_on(int8_sample, "fp16", network_of(int8_sample, "int8", weakly_typed=True).model)["passed"]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("red and blue swapped", "closer to those with red and blue swapped"),
        ("scores capped at 0.23", r"0 of \d+ test detections match"),
        ("a class lowered", rf"1 of 5 classes are wrong \({sample.NAMES[-1]}\)"),
    ],
)
def test_a_failure_says_what_is_wrong(int8_sample, fault, text):
    assert re.search(text, " ".join(check["text"] for check in verdict_with(int8_sample, fault)["checks"]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_no_number_fails(int8_sample, value):
    def spoil(outputs):
        outputs[int8_sample.manifest.spec.head.levels[0].scores.output].flat[1234] = value

    assert "outputs" in failed_checks(verdict_on(int8_sample, on_outputs=spoil))


@pytest.mark.parametrize(
    "rows", [[0] * 7, [0, 1, 2, 3, 4, 5, 5], [0, 1, 2, 3, 4, 0, 1], [5, 1, 2, 3, 4, 0, 6], [6, 5, 4, 3, 2, 1, 0]]
)
def test_wrong_rows_in_a_full_batch_fail(batched, rows):
    def reorder(outputs):
        outputs |= {name: tensor[rows] for name, tensor in outputs.items() if len(tensor) == 7}

    assert failed_checks(verdict_on(batched, on_outputs=reorder)) == {"batch"}


def test_the_verdict_reads_pass_or_fail(int8_sample, tmp_path):
    code, out, _ = run_cli("verify", int8_sample.path, "--device", "cpu")
    assert code == 0
    assert int(re.fullmatch(r"PASS: (\d+) of \1 test detections match \(INT8, cpu\)\n", out)[1]) >= 3
    code, out, err = run_cli("verify", tmp_path / "absent")
    assert (code, out, bool(re.search("FAIL: .* does not exist", err))) == (1, "", True)
    code, out, _ = run_cli("verify", tmp_path / "absent", "--json")
    assert (code, '"verdict": "FAIL"' in out, "does not exist" in out) == (1, True, True)


def test_the_frames_hold_nothing_of_the_users_but_their_tone(int8_sample):
    """Mirrored frames have the same average colour and contrast."""
    scenes = [sample.scene(seed).image for seed in range(3)]
    stored = []
    for frames in (scenes, [scene[:, ::-1] for scene in scenes]):
        builder = SelfTestBuilder.for_network(network_of(int8_sample, "fp32"), [[frame] for frame in frames])
        builder.add(["model.onnx"], "float", network_of(int8_sample, "fp32"))
        stored.append(builder.build().to_bytes())
    assert stored[0] == stored[1]


def test_a_model_that_never_fires_is_said_not_to_be_checked_and_still_fails_when_faulty(tmp_path):
    model = onnx.load(sample.MODEL)
    for tensor in model.graph.initializer:
        if tuple(tensor.dims) == (len(sample.NAMES),):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) - 25, tensor.name))
    onnx.save(model, tmp_path / "blind.onnx")
    blind = edgekit.convert(tmp_path / "blind.onnx", tmp_path / "blind", "fp32", build=False)
    assert any("self-test does not check detections" in note for note in blind.manifest.report["notes"])
    code, out, _ = run_cli("verify", blind.path, "--device", "cpu")
    assert (code, "detections match" in out, "Not checked: detections" in out) == (0, False, True)
    assert not verdict_with(blind, "red and blue swapped")["passed"]


def test_adding_mirrored_frames_does_not_excuse_a_wrong_fp16_typed_graph(int8_sample, monkeypatch):
    source = network_of(int8_sample, "int8", weakly_typed=True)
    validation = fp16.ValidationSet.gather(source, [[sample.scene(seed).image] for seed in range(4)])
    assert fp16.checked_half(source, validation, silent).report["agreement"] > 0.85
    moved = source.spec.with_head(replace(source.spec.head, cell_offset=3))
    monkeypatch.setattr(fp16, "with_half_rounding", lambda _: replace(source, spec=moved))
    with pytest.raises(VerificationError, match="detections differ"):
        fp16.checked_half(source, validation, silent)


def check_real_model(bundle, right, float_too=True):
    kinds = {(graph.precision, graph.weakly_typed) for graph in bundle.manifest.graphs}
    for kind in right:
        report = verdict_on(bundle, *right_engine(bundle, kind))
        assert (report["passed"], report["not_checked"]) == (True, []), (kind, report)
    # The faulty INT8 engines also round differently from the variant that they stand for.
    other_rounding = right_engine(bundle, "Q/DQ in FP32" if ("int8", False) in kinds else "Q/DQ in TF32")
    for precision, model in (other_rounding, *[("fp32", None)] * float_too):
        assert [fault for fault in FAULTS if verdict_with(bundle, fault, precision, model)["passed"]] == []


def test_yolov8n(data, tmp_path_factory):
    check_real_model(int8_bundle("yolov8n", data, tmp_path_factory), ["TF32", "Q/DQ in FP32"], float_too=False)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["yolov8n", *OTHER_MODELS])
def test_real_models_with_every_rounding(data, tmp_path_factory, model):
    check_real_model(int8_bundle(model, data, tmp_path_factory), RIGHT)
