"""Files that are not a usable ONNX model each get one message with the cause and the fix."""

import json
import logging
import zipfile

import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import graphs, sample
from edgekit.compiler.importer import onnx_file, read_source, weight_files
from edgekit.errors import ModelError
from tests.support.cli import run_cli

MODEL = sample.MODEL.read_bytes()
HEADER = json.dumps({"names": {"0": "person"}}).encode()
CONTENTS = {
    "empty": ("model.onnx", b"", "is empty"),
    "cut off": ("model.onnx", MODEL[: len(MODEL) // 2], "cut off or damaged"),
    "text": ("model.onnx", b"person\ncar\n", "not an ONNX file"),
    "an LFS pointer": ("model.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "a web page": ("model.onnx", b"\n<!DOCTYPE html><html></html>", "is a web page"),
    "a checkpoint": ("best.PT", b"anything", "PyTorch checkpoint. Export it to ONNX"),
    "a plan": ("model.onnx", b"ftrt" + bytes(range(200)), "TensorRT engine.*Give the ONNX file"),
    "a plan with a header": ("model", len(HEADER).to_bytes(4, "little") + HEADER + b"ftrt", "TensorRT engine"),
    "an unknown engine": ("model.engine", bytes(range(7, 99)), "TensorRT engine"),
}


@pytest.mark.parametrize("case", CONTENTS)
def test_another_kind_of_file_is_named(case, tmp_path):
    name, content, message = CONTENTS[case]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_source(tmp_path / name)


def test_content_counts_and_not_the_suffix(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.onnx", "w") as archive:
        archive.writestr("best/data.pkl", b"")
    with pytest.raises(ModelError, match="PyTorch checkpoint"):
        read_source(tmp_path / "model.onnx")
    (tmp_path / "modèle 1.engine").write_bytes(MODEL)
    assert read_source(tmp_path / "modèle 1.engine").sha256 == read_source(sample.MODEL).sha256


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        read_source(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        read_source(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(onnx_file.MAX_BYTES + 1)
    with pytest.raises(ModelError, match="over 2 GB"):
        read_source(tmp_path / "huge.onnx")


@given(st.integers(1, len(MODEL) // 2) | st.integers(1, 64))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.mktemp("cut") / "model.onnx"
    path.write_bytes(MODEL[:length])
    with pytest.raises(ModelError):
        read_source(path)


def saved(body, folder, opset=17):
    header = f'<ir_version: 8, opset_import: ["": {opset}]> g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) '
    onnx.save(onnx.parser.parse_model(header + body), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("opset", [13, 17])
def test_constants_become_initializers_that_hold_no_protobuf(opset, tmp_path):
    graph = read_source(saved("{ k = Constant<value = float {2}>() y = Mul(x, k) }", tmp_path, opset)).model.graph
    assert [node.op_type for node in graph] == ["Mul"]
    assert [type(value.const_value) for value in graph.initializers.values()] == [ir.Tensor]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{ y = Mul(x, absent) }", "the tensor 'absent' is missing"),
        ("{ z = Relu(x) }", "the tensor 'y' is missing"),
        ("{ z = Mul(x, y) y = Relu(z) }", "cycle"),
        ("<float[3] k = {1, 2}> { y = Mul(x, k) }", "reshape"),
    ],
)
def test_a_malformed_graph_gets_one_short_message(body, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # as in a program that has not set up logging
    with pytest.raises(ModelError, match=f"is not a valid ONNX graph: .{{0,200}}{cause}.{{0,99}}$"):
        read_source(saved(body, tmp_path))
    assert not capsys.readouterr().err


def test_inspect_names_a_missing_tensor(tmp_path):
    result = run_cli("inspect", saved("{ y = Mul(x, absent) }", tmp_path))
    assert result.code != 0
    assert "the tensor 'absent' is missing" in result.err


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(sample.MODEL), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_weights_are_read_and_hashed(external):
    source, weights = read_source(external), external.with_name("weights.bin")
    arrays = (map(graphs.constant, s.model.graph.initializers.values()) for s in (source, read_source(sample.MODEL)))
    assert all((ours == theirs).all() for ours, theirs in zip(*arrays, strict=True))
    assert (weight_files(external), weight_files(sample.MODEL)) == (["weights.bin"], [])
    weights.write_bytes(weights.read_bytes()[::-1])
    assert read_source(external).sha256 != source.sha256


def test_missing_or_short_external_weights_are_named(external):
    weights = external.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ModelError, match=r"weights\.bin is cut off"):
        read_source(external)
    weights.unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing"):
        read_source(external)


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "weights.bin"])
def test_weights_outside_the_folder_are_not_read(location, external, tmp_path):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("weights.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location.format(outside=outside) if entry.key == "location" else entry.value
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside its folder"):
        read_source(external)


def test_integer_operators_are_refused_with_the_cause(data):
    with pytest.raises(ModelError, match=r"ConvInteger.*TensorRT cannot parse.*float model"):
        read_source(data / "models/yolov8n-ort-int8.onnx")
