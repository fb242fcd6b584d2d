"""Layers go all the way through convert, and reach the bundle as nodes that their plugins accept."""

import runpy

import numpy as np
import onnx
import pytest

import edgekit
from edgekit import graphs, layers, sample
from edgekit.backends.onnx_runtime import Session
from edgekit.evaluation import evaluate, match_classes, read_coco
from edgekit.layers import fusion, variants
from tests.layers import builds
from tests.layers.cases import Case
from tests.layers.driver import run_on_cpu

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.layers import foreign  # noqa: E402

RECIPE = {"color": "rgb", "mean": [0, 0, 0], "std": [255, 255, 255], "fit": "letterbox"}


class Detector(nn.Module):
    """Random weights, a YOLOX head, and the layers under test between them."""

    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.Tanh(), *middle, nn.Conv2d(8, 7, 1))
        self.body[-1].bias.data[4:] += 1  # so that it detects something

    def forward(self, x):
        rows = self.body(x).flatten(2).transpose(1, 2)
        cells = torch.from_numpy(
            np.indices([int(size) // 8 for size in x.shape[2:]], np.float32).reshape(2, -1)[::-1].T.copy()
        )
        return torch.cat([(rows[..., :2] + cells) * 8, rows[..., 2:4].exp() * 8, rows[..., 4:].sigmoid()], 2)


class Filter(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.forth, self.mix, self.back = layers.RealFft2(norm), nn.Conv2d(16, 16, 1), layers.InverseRealFft2(norm)

    def forward(self, x):
        return self.back(self.mix(self.forth(x)), x.shape[3])


def graphs_of(bundle):
    return {graph: graphs.parse(bundle.read(graph.file)) for graph in bundle.manifest.graphs}


def layer_calls(model, batch=1):
    """Each layer node with the tensors that it gets in a run, and what its body makes of them."""
    model = variants.attach_bodies(model)
    nodes = [node for node in model.graph if variants.is_layer(node)]
    probed = graphs.extract(model, [value for node in nodes for value in (*node.inputs, *node.outputs)])
    session = Session(graphs.serialize(probed))
    random = np.random.default_rng(0)
    tensors = session.run(
        {name: random.integers(0, 256, (batch, *kind.shape)) for name, kind in session.inputs.items()}
    )
    for node in nodes:
        attributes = {name: value for name, value in graphs.attributes_of(node).items() if "plugin_" not in name}
        inputs = tuple(tensors[value.name] for value in node.inputs)
        yield Case(node.op_type, inputs, attributes), tensors[node.outputs[0].name]


def assert_kernels_reproduce_the_bodies(bundle, names, batch=1):
    """In every plugin graph. Each has a plugin-free one next in line."""
    models = graphs_of(bundle)
    assert not bundle.manifest.report["dropped"]
    assert bundle.manifest.graphs[0].plugins == ("edgekit",)
    for graph, following in zip(models, [*list(models)[1:], None], strict=True):
        assert not models[graph].functions
        if not graph.plugins:
            continue
        assert (following.precision, following.plugins) == (graph.precision, ())
        calls = list(layer_calls(models[graph], batch))
        assert sorted(case.name for case, _ in calls) == sorted(names)
        for case, expected in calls:
            assert [x.dtype for x in case.inputs] == [x.dtype for x in case.typed(expected.dtype).inputs]
            actual = run_on_cpu(case, builds.kernels_on_cpu())
            np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return sample.save_scenes(tmp_path_factory.mktemp("frames"), 320, 180, count=16)


@pytest.fixture
def untrained(monkeypatch):
    """Random weights follow no object, so the scene check would rightly refuse them."""
    monkeypatch.setattr("edgekit.compiler.pipeline.check_scene", lambda *_: [])


def test_own_and_found_layers_survive_a_batch_and_fp16(tmp_path, frames, untrained):
    middle = layers.SelectiveScan2d(8, 2), Filter("ortho"), foreign.Warp(8), layers.DySample(8)
    source = edgekit.export(Detector(*middle), torch.rand(1, 3, 128, 128), recipe=RECIPE, names=("a", "b"))
    bundle = edgekit.convert(source, tmp_path / "b", calib=frames, batch=2, build=False)
    assert bundle.manifest.spec.names == ("a", "b")
    names = ["SelectiveScan2d", "RealFft2", "InverseRealFft2", "AffineSample", "DySample"]
    assert_kernels_reproduce_the_bodies(bundle, names, batch=2)


def test_a_found_dysample_is_fitted_to_the_camera(tmp_path):
    model = foreign.exported(Detector(foreign.Upsampler(8)), torch.rand(1, 3, 128, 128), free_batch=False)
    onnx.save(model, tmp_path / "model.onnx")
    bundle = edgekit.convert(tmp_path / "model.onnx", tmp_path / "b", frame=(320, 120), build=False)
    assert bundle.manifest.spec.recipes[0].height == 64
    assert_kernels_reproduce_the_bodies(bundle, ["DySample"])


def test_fourier_sums_past_the_largest_half_stay_finite_in_an_fp16_bundle(tmp_path, frames, untrained):
    module = Detector(
        offset := nn.Conv2d(8, 8, 1), Filter("backward"), nn.InstanceNorm2d(8), nn.Upsample(scale_factor=2)
    )
    nn.init.constant_(offset.bias, 200)
    nn.init.normal_(offset.weight, std=100)
    source = edgekit.export(module, torch.rand(1, 3, 320, 320), recipe=RECIPE)
    for calib in (frames, None):
        bundle = edgekit.convert(source, tmp_path / "b", calib=calib, build=False)
        assert bundle.manifest.graphs[0].precision == "fp16"
        (_, spectrum), (_, maps) = layer_calls(graphs.parse(bundle.read("model.onnx")))
        assert np.finfo(np.float16).max < np.abs(spectrum).max() < np.inf
        assert np.isfinite(maps).all()


@pytest.fixture(scope="module")
def snake_model():
    snake = runpy.run_path(builds.SOURCES / "example" / "snake.py")["Snake"]
    module = Detector(snake(1.5), nn.Upsample(scale_factor=2))
    return edgekit.export(module, torch.rand(1, 3, 128, 128), recipe=RECIPE)


def test_a_users_plugin_travels_in_the_bundle_with_its_body_as_the_fallback(snake_model, frames, tmp_path):
    builds.need("g++")
    library = tmp_path / "libacme_plugins.so"
    builds.run(*builds.compile_on_cpu(builds.SOURCES / "example" / "snake.cu", tmp_path / "snake.o"))
    builds.link_with_driver([tmp_path / "snake.o"], library)
    bundle = edgekit.convert(snake_model, tmp_path / "b", "int8", frames, plugins=[library], max_drop=50, build=False)
    (first, with_plugin), (second, without), *_ = graphs_of(bundle).items()
    assert (first.precision, first.plugins, second.plugins) == ("int8", (library.name,), ())
    assert bundle.read(library.name) == library.read_bytes()
    assert not variants.layer_names(without)
    assert not with_plugin.functions
    with_plugin.functions.update(graphs.parse(snake_model.read_bytes()).functions)
    for function in with_plugin.functions.values():
        function.opset_imports[""] = graphs.opset_of(with_plugin)
    [(case, expected)] = layer_calls(with_plugin)
    np.testing.assert_allclose(run_on_cpu(case, library), expected, atol=2e-3)


def test_without_its_library_a_users_layer_is_standard_operators(snake_model, tmp_path):
    models = graphs_of(edgekit.convert(snake_model, tmp_path / "b", build=False))
    assert not any(graph.plugins or model.functions for graph, model in models.items())


def test_the_attention_of_a_real_model_is_fused_and_gives_the_same_outputs(data):
    model = onnx.load(data / "models" / "deimv2-atto.onnx")
    del model.graph.input[1:]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([[320, 320]]), "orig_target_sizes"))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    fused, found = fusion.fuse(source := graphs.from_proto(model))
    assert found == ["DeformableAttention"] * 3
    assert not any(node.op_type == "GridSample" for node in fused.graph)
    feed = {"images": np.random.default_rng(0).random((1, 3, 320, 320))}
    ours, theirs = (Session(graphs.serialize(one)).run(feed)["scores"] for one in (fused, source))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_a_real_model_keeps_its_map_with_its_attention_fused(data, tmp_path):
    coco = data / "coco"
    bundle = edgekit.convert(data / "models" / "deimv2-atto.onnx", tmp_path / "b", calib=coco / "calib", build=False)
    assert_kernels_reproduce_the_bodies(bundle, ["DeformableAttention"] * 3)
    dataset = read_coco(coco / "val.json", coco / "val")
    with edgekit.Detector(bundle.path, conf=0.001, max_det=100, multi_label=True, device="cpu") as detector:
        scores = evaluate(detector, dataset, match_classes(bundle.manifest.spec.names, dataset))
    assert 100 * scores.map50_95 == pytest.approx(24.98, abs=0.05)
