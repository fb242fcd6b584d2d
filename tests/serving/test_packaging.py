import configparser
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import edgekit
from edgekit import graphs, sample
from edgekit.backends.onnx_runtime import Session
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.library import installed_module
from edgekit.compiler.network import Network
from edgekit.serving import packaging
from edgekit.serving.packaging import run_package
from edgekit.serving.serving_model import build_serving_model
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.task import CallOptions
from tests.support.cli import run_cli
from tests.support.crowds import random_head
from tests.support.toys import locator, toy_bundle


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return edgekit.convert(sample.MODEL, tmp_path_factory.mktemp("sample") / "my gate.edgekit", batch=2, build=False)


def constant_network(spec, outputs):
    nodes = [helper.make_node("Constant", [], [name], value=numpy_helper.from_array(x)) for name, x in outputs.items()]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, *spec.recipes[0].shape))
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in outputs.items()
    ]
    return helper.make_model(
        helper.make_graph(nodes, "fixed", [image], declared), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    )


@given(st.integers(0, 2**32), st.booleans())
def test_any_head_inside_the_graph_gives_the_runtimes_candidates(seed, multi_label):
    spec, outputs = random_head(np.random.default_rng(seed))
    spec = spec.with_head(replace(spec.head, multi_label=multi_label))
    session = Session(
        graphs.serialize(build_serving_model(graphs.from_proto(constant_network(spec, outputs)), spec, None))
    )
    scores, class_id, corners = run_package(session, spec, np.zeros((9, 9), np.uint8))
    expected = postprocess(
        {name: x[0] for name, x in outputs.items()}, spec, CallOptions(0, max_det=30, suppress=False)
    )
    np.testing.assert_allclose(scores[: len(expected)], expected.confidence, atol=1e-5)
    same = (expected.class_id[:, None] == class_id) & np.isclose(expected.xyxy[:, None], corners, 1e-4, 1e-3).all(
        axis=2
    )
    assert same.any(axis=1).all()


def test_a_triton_repository_gives_the_detectors_results(bundle, tmp_path):
    assert run_cli("package", bundle.path, "--for", "triton", "-o", tmp_path / "models").code == 0
    session, image = Session((tmp_path / "models/my_gate/1/model.onnx").read_bytes()), sample.scene(3, 320, 320).image
    scores, class_id, corners = run_package(session, bundle.manifest.spec, image)
    expected = edgekit.Detector(bundle, device="cpu")(image)
    assert len(expected) == (scores > 0).sum() > 2
    found = edgekit.Detections(corners, scores, class_id)[scores > 0]
    found, expected = (one[one.xyxy.sum(axis=1).argsort()] for one in (found, expected))
    np.testing.assert_array_equal(found.class_id, expected.class_id)
    np.testing.assert_allclose(found.xyxy.clip(0, 320), expected.xyxy, atol=0.5)


def test_the_triton_configuration_fits_its_schema_and_the_model(bundle, tmp_path):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    run_cli("package", bundle.path, "-o", tmp_path / "models")
    config = text_format.Parse((tmp_path / "models/my_gate/config.pbtxt").read_text(), schema.ModelConfig())
    session = Session((tmp_path / "models/my_gate/1/model.onnx").read_bytes())
    assert (config.max_batch_size, session.fixed_batch, config.HasField("dynamic_batching")) == (2, None, True)
    for declared, actual in ((config.input, session.inputs), (config.output, session.outputs)):
        assert {one.name: tuple(one.dims) for one in declared} == {name: one.shape for name, one in actual.items()}


def test_a_deepstream_configuration_follows_the_recipe_and_its_model_builds(bundle, tmp_path):
    assert run_cli("package", bundle.path, "--for", "deepstream", "-o", tmp_path / "out", "--conf", 0.4).code == 0
    config = configparser.ConfigParser()
    config.read(tmp_path / "out/config_infer.txt")
    expected = {
        "num-detected-classes": "5",
        "batch-size": "2",
        "network-mode": "2",
        "model-engine-file": "model.onnx_b2_gpu0_fp16.engine",
        "symmetric-padding": "1",
        "cluster-mode": "2",
    }
    assert {key: config["property"][key] for key in expected} == expected
    assert dict(config["class-attrs-all"]) == {"pre-cluster-threshold": "0.4", "nms-iou-threshold": "0.7"}
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    if installed_module():
        assert build_plan((tmp_path / "out/model.onnx").read_bytes(), 2)


def test_names_stay_one_to_a_line_and_no_folder_is_replaced(tmp_path):
    network = locator()
    toy = toy_bundle(
        tmp_path / "toy", Network(network.model, network.spec.with_head(network.spec.head, ("a;b", "", "c\n[d]")))
    )
    assert run_cli("package", toy.path, "--for", "deepstream", "-o", tmp_path / "out").code == 0
    assert (tmp_path / "out/labels.txt").read_text() == "a,b\n1\nc [d]\n"
    config = (tmp_path / "out/config_infer.txt").read_text().splitlines()
    assert {"network-mode=0", "model-engine-file=model.onnx_b1_gpu0_fp32.engine"} <= set(config)
    assert "left alone" in run_cli("package", toy.path, "-o", toy.path).err


@pytest.mark.parametrize(("output", "shift"), [(0, 2.0), (1, 1.0), (2, 0.1)], ids=["scores", "classes", "boxes"])
def test_a_serving_model_with_a_wrong_output_is_refused(bundle, tmp_path, monkeypatch, output, shift):
    def build_wrongly(*arguments):
        model = build_serving_model(*arguments)
        right = model.graph.outputs[output]
        wrong = graphs.NodeBuilder(right).Add(right, np.float32(shift))
        graphs.replace_value(right, wrong)
        wrong.producer().replace_input_with(0, right)
        return model

    monkeypatch.setattr(packaging, "build_serving_model", build_wrongly)
    assert "does not give the bundle's boxes" in run_cli("package", bundle.path, "-o", tmp_path / "out").err
    assert not (tmp_path / "out").exists()
