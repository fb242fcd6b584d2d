import os

import numpy as np
import pytest

import edgekit
from edgekit import Engine, Enhancer, Segmenter
from edgekit.backends.backend import GpuLoader
from edgekit.bundle import DenseOutput, Map, ModelSpec, Recipe, Scaling
from edgekit.errors import EdgekitError, InferenceError, InputError
from edgekit.runtime import engine_build
from edgekit.tasks.dense.dense_tasks import resize_maps
from edgekit.tasks.dense.maps import Maps
from tests.support import task_toys as toys
from tests.support.backends import BACKENDS, ON_A_GPU, detector_on, runner_on
from tests.support.emulated_gpu import EmulatedGpu, HostExecutor
from tests.support.task_toys import bundle_of, on_host
from tests.support.toys import picture, toy_bundle

THERMAL = Scaling(7000, 8020)
SCENE = {"red": (8, 6, 20, 14), "green": (24, 2, 40, 20), "blue": (2, 18, 12, 22)}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    networks = {Segmenter: toys.colours(THERMAL), Enhancer: toys.brightener(), Engine: toys.policy()}
    found = {kind: bundle_of(network, folder / kind.__name__) for kind, network in networks.items()}
    return found | {edgekit.Detector: toy_bundle(folder / "Detector")}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_named_map_comes_back_in_the_frames_own_pixels(bundles, backend):
    wide, tall = picture(48, 24, **SCENE), picture(22, 32, red=(3, 4, 9, 30))
    with runner_on(backend, Segmenter, bundles[Segmenter]) as segmenter:
        results = segmenter([wide, tall, wide[::-1]])
    for maps, frame in zip(results, [wide, tall, wide[::-1]], strict=True):
        assert list(maps) == ["colour", "red", "depth"]
        np.testing.assert_array_equal(maps.class_map, frame[..., ::-1].argmax(axis=2))
        np.testing.assert_array_equal(maps.mask, frame[..., 2] > 0)
        np.testing.assert_allclose(maps["depth"], frame[..., 0] / 255, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tiles_keep_the_detail_that_shrinking_loses(bundles, backend):
    frame = np.random.default_rng(0).integers(0, 256, (50, 101, 3), np.uint8)
    with runner_on(backend, Segmenter, bundles[Segmenter]) as segmenter:
        np.testing.assert_allclose(segmenter(frame, tile=True)["depth"], frame[..., 0] / 255, atol=1e-3)
        assert np.abs(segmenter(frame)["depth"] - frame[..., 0] / 255).mean() > 0.1


def test_tiles_that_disagree_are_blended_without_a_seam():
    spec = ModelSpec((Recipe("image", 48, 32),), DenseOutput((Map("out", "values", 1, 32, 48),)))
    runs = [{"out": np.full((1, 32, 48), level, np.float32)} for level in (0, 1)]
    row = resize_maps(spec.output.maps, spec.recipes[0], runs, [(0, 0, 48, 32), (28, 0, 48, 32)])[0][9]
    np.testing.assert_allclose(row, np.interp(np.arange(76), (27, 48), (0, 1)), atol=1e-6)


def test_a_frame_is_one_graph_launch_and_allocates_nothing(bundles):
    segmenter, frame = runner_on("emulated", Segmenter, bundles[Segmenter]), picture(24, 8)
    segmenter(frame), segmenter(frame)
    segmenter.gpu.counts.clear()
    segmenter(frame)
    assert (segmenter.gpu.counts["graph launches"], segmenter.gpu.counts["allocations"]) == (1, 0)


def test_connected_parts_become_detections_with_centroids():
    soft = np.zeros((20, 30), np.float32)
    soft[2:4, 3:7], soft[10, 10], soft[11, 11], soft[19, 29] = 0.7, 0.6, 0.9, 0.4
    maps = Maps([Map("out", "mask", 1, 20, 30)], [soft], ("target",))
    found = maps.targets()
    assert found.xyxy.tolist() == [[10, 10, 12, 12], [3, 2, 7, 4]]
    assert (found.centroid.tolist(), found.labels, found.truncated) == ([[11, 11], [5, 3]], ["target"] * 2, False)
    np.testing.assert_allclose(found.confidence, [0.9, 0.7])
    np.testing.assert_array_equal(found.mask.any(axis=0), maps.mask)
    assert found[1].shifted(1, 2).centroid.tolist() == [[6, 5]]
    assert (len(maps.targets(0.3)), len(maps.targets(0.95)), maps.targets(max_det=1).truncated) == (3, 0, True)
    with pytest.raises(InputError, match="kind classes"):
        _ = maps.class_map


@pytest.mark.parametrize("backend", BACKENDS)
def test_16_bit_frames_are_scaled_as_the_bundle_records(bundles, backend):
    counts = np.random.default_rng(0).integers(6000, 9000, (32, 48)).astype(np.uint16)
    with runner_on(backend, Segmenter, bundles[Segmenter]) as segmenter:
        expected = ((counts - 7000.0) / 1020).clip(0, 1)
        np.testing.assert_allclose(segmenter(counts)["depth"], expected, atol=0.6 / 255)
        np.testing.assert_allclose(segmenter(counts.astype(">u2"))["depth"], expected, atol=0.6 / 255)


def test_16_bit_frames_are_refused_where_no_scaling_is_recorded(bundles):
    with Enhancer(bundles[Enhancer], "cpu") as enhancer, pytest.raises(InputError, match="thermal="):
        enhancer(np.zeros((8, 8), np.uint16))


def test_percentiles_ignore_a_dead_and_a_hot_pixel():
    counts = np.linspace(7000, 7255, 1000).round().astype(np.uint16)
    counts[0], counts[-1] = 0, 65535
    assert np.abs(Scaling(0.2, 99.9, True).to_bytes(counts)[1:-1] - (counts[1:-1] - 7000.0)).max() <= 1
    assert not Scaling(0, 100, True).to_bytes(np.full(9, 7000, np.uint16)).any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_enhanced_frame_feeds_a_detector_and_a_segmenter(bundles, backend):
    dark = picture(96, 64, red=(10, 20, 50, 40)) // 4
    with (
        runner_on(backend, Enhancer, bundles[Enhancer]) as enhancer,
        runner_on(backend, Segmenter, bundles[Segmenter]) as segmenter,
        detector_on(backend, bundles[edgekit.Detector]) as detector,
    ):
        bright, later = enhancer(dark), enhancer([dark[::-1], dark * 0])
        assert hasattr(bright, "__cuda_array_interface__") == (backend in ("torch", "tensorrt"))
        np.testing.assert_array_equal(on_host(bright), dark * 4)
        assert not on_host(later[1]).any()
        assert (len(detector(dark)), detector(bright).xyxy.tolist()) == (0, [[10, 20, 50, 40]])
        assert segmenter(bright).targets().xyxy.tolist() == [[10, 20, 50, 40]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_engine_takes_any_number_of_named_rows(bundles, backend):
    state, steps = np.arange(20.0).reshape(4, 5).T, np.arange(5, dtype=np.int32)[:, None]
    with runner_on(backend, Engine, bundles[Engine]) as engine:
        outputs = engine({"steps": steps, "state": state})
        assert engine.inputs == {"state": ((None, 4), "float32"), "steps": ((None, 1), "int64")}
        assert engine(state=[[1, 2, 3, 4]], steps=[[2]])["action"].tolist() == [[2, 4, 6, 8]]
    np.testing.assert_array_equal(outputs["action"], (state * steps).astype(np.float32), strict=True)
    np.testing.assert_array_equal(outputs["twice"], 2 * steps.astype(np.int64), strict=True)


@pytest.mark.parametrize("backend", ON_A_GPU)
def test_an_engine_answers_arrays_on_the_gpu_with_arrays_on_the_gpu(bundles, backend):
    import cupy

    with runner_on(backend, Engine, bundles[Engine]) as engine, cupy.cuda.Stream(non_blocking=True):
        state = cupy.arange(12, dtype=cupy.float64).reshape(4, 3).T
        outputs = engine(state=state, steps=np.full((3, 1), 3))
        assert isinstance(outputs["action"], cupy.ndarray)
        assert (outputs["action"].tolist(), outputs["twice"].tolist()) == ((3 * state).tolist(), [[6]] * 3)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"state": [[1, 2, 3, 4]]}, InputError, r"inputs are \['state', 'steps'\]"),
        ({"state": [1, 2, 3, 4], "steps": [[1]]}, InputError, r"shape \(4,\), and the bundle takes \(N, 4\)"),
        ({"state": np.ones((2, 4)), "steps": [[1]]}, InputError, "same number of samples"),
        ({"state": np.ones((1, 4)), "steps": [[1.5]]}, InputError, "float64 values, where the model takes int64"),
        ({"state": np.ones((1, 4), np.uint8), "steps": [[1]]}, InputError, "uint8 values"),
        ({"state": None, "steps": [[1]]}, InputError, "not usable"),
        ({"state": [[1, 2, 3, np.nan]], "steps": [[1]]}, InferenceError, "'action' holds NaN"),
    ],
)
def test_an_engine_refuses_what_it_cannot_run_truly(bundles, inputs, error, message):
    with Engine(bundles[Engine], "cpu") as engine, pytest.raises(error, match=message):
        engine(inputs)


def test_the_wrong_class_names_the_right_one(bundles):
    for right, bundle in bundles.items():
        for wrong in set(bundles) - {right}:
            with pytest.raises(InputError, match=f"edgekit.{right.__name__}"):
                wrong(bundle.path)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_reload_fork_and_close_are_the_detectors(bundles, backend, tmp_path, monkeypatch):
    frame = np.full((4, 6, 3), 10, np.uint8)
    with runner_on(backend, Enhancer, bundles[Enhancer]) as enhancer:
        with pytest.raises(InputError, match="Segmenter"):
            enhancer.reload(bundles[Segmenter])
        assert (enhancer(frame) == 40).all()
        enhancer.reload(bundle_of(toys.brightener(2.0), tmp_path / "other"))
        assert (enhancer(frame) == 20).all()
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: 0)
            with pytest.raises(EdgekitError, match="Enhancer was made before a fork"):
                enhancer(frame)
    with pytest.raises(EdgekitError, match="Enhancer is closed"):
        enhancer(frame)


@pytest.mark.parametrize("kind", [Segmenter, Enhancer, Engine])
def test_a_new_engine_is_tried_on_its_self_test(bundles, kind, monkeypatch):
    monkeypatch.setattr(engine_build, "_TIMED_RUNS", 1)
    monkeypatch.setattr(engine_build, "_USUAL_FRAME", (12, 8))
    gpu, bundle = EmulatedGpu(), bundles[kind]
    loader = GpuLoader(gpu, lambda: HostExecutor(gpu, bundle.read("model.onnx")))
    assert engine_build.verify_engine(bundle, *bundle.manifest.graphs, loader).error < 0.005
