"""No DLA is at hand: these check what is asked of TensorRT, on a stand-in, and the refusals."""

import json

import onnx
import pytest

import edgekit
from edgekit import graphs, sample
from edgekit.backends.tensorrt import library
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.dla import Dla, calibration_cache, check_dla
from edgekit.backends.tensorrt.tensorrt_backend import TensorRTBackend
from edgekit.errors import EngineError
from tests.backends.variants import toy_with
from tests.support.cli import run_cli
from tests.support.nets import detector
from tests.support.toys import locator, picture, toy_bundle


def built_with(orin, version, **options):
    """Whether the network is strongly typed, and the builder's flags beside TF32."""
    orin.set(version=version)
    assert build_plan(graphs.serialize(detector("y = Softmax(x)").model), **options)
    build = orin.noted("build")[-1]
    return build["strongly_typed"], set(build["flags"]) - {"TF32"}


@pytest.mark.parametrize(
    ("version", "weak_types", "expected"),
    [
        ("10.3.0", (), (True, set())),
        ("10.16.2.1", ("fp16",), (False, {"FP16"})),
        ("11.4.1", ("fp16", "int8"), (True, set())),
    ],
)
def test_only_tensorrt_10_is_weakly_typed_and_only_when_asked(orin, version, weak_types, expected):
    assert built_with(orin, version, weak_types=weak_types) == expected


def test_on_10_3_a_dla_gets_our_ranges_and_lists_what_falls_back(orin):
    dla = Dla(1, {"image": 127.0})
    _, flags = built_with(orin, "10.3.0", weak_types=("fp16", "int8"), dla=dla)
    assert (flags, orin.noted("build")[0]["dla"]) == ({"INT8", "FP16", "GPU_FALLBACK"}, 1)
    assert dla.gpu_layers == ["node_of_y"]
    assert orin.noted("scales")[0]["scales"] == {"image": 1.0}


def test_on_11_4_1_a_dla_is_strongly_typed(orin):
    assert built_with(orin, "11.4.1", weak_types=("fp16",), dla=Dla(0)) == (True, {"GPU_FALLBACK"})


def test_a_dla_engine_takes_one_shape_and_loads_without_a_builder(orin, tmp_path):
    bundle = toy_with(tmp_path / "toy", "fp16", network=locator(batch=2, free_batch=True))
    assert run_cli("build", bundle.path, "--dla", "1").code == 0
    assert [(build["dla"], build["profiles"]) for build in orin.noted("build")] == [(1, [[2, 2, 2]])]
    orin.forget()
    with edgekit.Detector(bundle, device="dla:1", build=False) as running:
        assert running(picture(96, 64, red=(5, 5, 30, 30))).xyxy.tolist() == [[5, 5, 30, 30]]
    assert not orin.noted("Builder")


def test_a_scale_is_written_most_significant_byte_first():
    assert calibration_cache({"a b:0": 1.0}, (10, 3, 0)).splitlines()[1] == b"a b:0: 3c010204"


@pytest.mark.parametrize(
    ("version", "cores", "core", "message"),
    [
        ("10.16.2", 2, 0, "no DLA support"),
        ("11.4.0", 2, 0, "no DLA support"),
        ("11.5.0", 2, 0, "no DLA support"),
        ("10.3.0", 0, 0, "0 DLA cores"),
        ("11.4.1", 2, 2, "no core 2"),
    ],
)
def test_a_version_or_a_board_without_one_is_refused(orin, version, cores, core, message):
    orin.set(version=version, dla_cores=cores)
    with pytest.raises(EngineError, match=message):
        check_dla(library.load_tensorrt(), core)


@pytest.mark.skipif(library.installed_module() != "tensorrt_rtx", reason="needs TensorRT-RTX alone")
def test_a_builder_that_would_ignore_the_dla_is_refused(tmp_path):
    code, _, err = run_cli("build", toy_bundle(tmp_path / "toy").path, "--dla", "0")
    assert (code, "no DLA support" in err) == (1, True)


def test_convert_gives_every_tensor_a_range_and_each_version_its_graphs(tmp_path, orin):
    frames = sample.save_scenes(tmp_path / "frames", count=12)
    bundle = edgekit.convert(sample.MODEL, tmp_path / "out", "int8", frames, max_drop=10, dla=0, build=False)
    ranges, graph = json.loads(bundle.read("dla-ranges.json")), onnx.load_from_string(bundle.read("dla.onnx")).graph
    inner = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
    assert set(ranges) == inner | {graph.input[0].name}
    for node in graph.node:
        assert node.op_type != "QuantizeLinear"
        if node.op_type in ("Add", "Concat", "MaxPool"):
            assert len({ranges[name] for name in node.input}) == 1

    for version, files in (
        ("10.3.0", ["dla.onnx", "fp16.onnx"]),
        ("11.4.1", ["model.onnx", "int8-fp32.onnx", "fp16.onnx"]),
    ):
        orin.set(version=version)
        assert [graph.file for graph in TensorRTBackend(None, 0).variants(bundle)] == files


@pytest.mark.parametrize(
    ("spoil", "builds_held"),
    [(bytes, 2), (lambda saved: saved.replace(b"10.3", b"10.4"), 1), (lambda saved: saved[:3], 1)],
)
def test_timings_are_saved_and_reused_unless_they_are_foreign_or_damaged(orin, tmp_path, spoil, builds_held):
    path = tmp_path / "timing" / "orin.cache"
    built_with(orin, "10.3.0", timing_cache=path)
    path.write_bytes(spoil(path.read_bytes()))
    built_with(orin, "10.3.0", timing_cache=path)
    assert path.read_bytes().count(b"+") == builds_held  # the stand-in adds one for each build
    assert not library.load_tensorrt().warnings
