"""Building, finding and refusing engines. TensorRT-RTX builds for real; where a GPU is needed, it is emulated."""

import logging
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

import edgekit
from edgekit.backends.tensorrt import library
from edgekit.backends.tensorrt.builder import build_plan, workspace_for
from edgekit.bundle import Graph, sha256
from edgekit.device import GpuModel, available_memory, find_gpu
from edgekit.errors import EngineError, VerificationError
from edgekit.runtime import loading
from edgekit.runtime.engines import build_engine, build_if_possible, building, store, supervisor, usable_engine, worker
from tests.support.cli import run_cli
from tests.support.emulated_gpu import EmulatedGpu, HostExecutor
from tests.support.toys import locator, picture, toy_bundle

ORIN = GpuModel("Orin", 87, 16, True)
TARGET = store.Target(ORIN, "TensorRT 10.3.0")
TRIAL = store.Trial(0.0, 1.0, False)

needs_a_builder = pytest.mark.skipif(not library.installed_module(), reason="no TensorRT or TensorRT-RTX")


@pytest.fixture
def bundle(tmp_path):
    return toy_bundle(tmp_path / "toy.edgekit")


@pytest.fixture
def on_orin(monkeypatch):
    """An Orin whose plans are the graphs themselves, tried on the emulated GPU."""

    def run_worker(stage, bundle, graph, dla, plan, progress):
        if stage == "build":
            plan.write_bytes(b"plan" + bundle.read(graph.file))
            return [] if dla is None else ["boxes", "scores"]
        gpu = EmulatedGpu()
        try:
            return msgspec.to_builtins(
                worker.try_out(gpu, lambda: HostExecutor(gpu, plan.read_bytes()[4:]), bundle, graph)
            )
        except VerificationError as error:
            raise EngineError(str(error)) from None

    monkeypatch.setattr(worker, "_TIMED_RUNS", 1)
    monkeypatch.setattr(building, "run_worker", run_worker)
    monkeypatch.setattr(building, "find_gpu", lambda: ORIN)
    monkeypatch.setattr(building, "installed_module", lambda: "tensorrt")
    monkeypatch.setattr(building, "this_target", lambda gpu, dla=None: replace(TARGET, dla=dla))


def add_engine(bundle, target=TARGET, trial=TRIAL):
    graph = bundle.manifest.graphs[0]
    record = store.Record(target, graph, bundle.manifest.files[graph.file], sha256(b"a real plan"), trial)
    return store.save(store.writable_folder(bundle), b"a real plan", record).path


def with_wrong_scores():
    model = locator().model
    next(node for node in model.graph.node if node.output[0] == "scores").op_type = "Add"
    return model.SerializeToString()


@needs_a_builder
def test_build_writes_a_plain_plan_and_says_what_built_it(bundle):
    code, out, err = run_cli("build", bundle.path)
    assert code == 0, err
    assert f"{library.load_tensorrt().name} built model.onnx (FP32)" in out
    assert ("has never run" in out) == (find_gpu() is None)
    (plan,) = bundle.path.glob("engines/*.engine")
    assert plan.read_bytes()[:4].isalpha()  # TensorRT's magic tag, with no header of ours before it


@needs_a_builder
def test_a_free_batch_builds_and_reports_progress():
    steps = []
    model = locator(batch=3, free_batch=True).model.SerializeToString()
    assert build_plan(model, 3, progress=lambda stage, done, total: steps.append(done / total))
    assert steps
    assert 0 <= min(steps) <= max(steps) <= 1


@needs_a_builder
def test_the_next_graph_is_tried_when_one_does_not_build(tmp_path):
    model = locator().model
    model.graph.node[0].op_type = "Unheard"
    broken = (Graph("broken.onnx", "fp16", 0.0), model.SerializeToString())
    failure, summary = build_engine(toy_bundle(tmp_path / "toy", extra_graphs=[broken]))
    assert re.search(r"broken\.onnx failed to build.*Unheard", failure, re.DOTALL)
    assert "built model.onnx" in summary


@needs_a_builder
@pytest.mark.parametrize(
    ("death", "cause"), [("os.abort()", "crashed (Aborted)"), ("os.kill(os.getpid(), 9)", "memory")]
)
def test_a_dying_builder_is_survived_and_the_old_engine_stays(bundle, monkeypatch, death, cause):
    run_cli("build", bundle.path)
    before = {path: path.read_bytes() for path in bundle.path.glob("engines/*")}
    script = f"import os, sys; print('last words', file=sys.stderr, flush=True); {death}"
    monkeypatch.setattr(supervisor, "WORKER", (sys.executable, "-c", script))
    code, _, err = run_cli("build", bundle.path)
    assert code == 1
    assert "failed to build" in err
    assert cause in err
    assert Path(re.search(r"The log is (\S+\.log)", err)[1]).read_text() == "last words\n"
    assert {path: path.read_bytes() for path in bundle.path.glob("engines/*")} == before


def test_with_no_tensorrt_the_message_says_how_to_build_on_the_device(bundle, monkeypatch):
    monkeypatch.setattr(building, "installed_module", lambda: None)
    (line,) = build_if_possible(bundle)
    assert "`edgekit build`" in line


def test_a_gpu_with_no_tensorrt_raises_instead_of_using_the_cpu(bundle, monkeypatch):
    monkeypatch.setattr(loading, "find_gpu", lambda: ORIN)
    monkeypatch.setattr(library, "installed_module", lambda: None)
    monkeypatch.setattr(building, "load_tensorrt", library.load_tensorrt.__wrapped__)
    with pytest.raises(EngineError, match="TensorRT is not installed"):
        edgekit.Detector(bundle)


def test_an_engine_that_builds_but_is_wrong_is_passed_over(tmp_path, on_orin):
    bundle = toy_bundle(tmp_path / "toy", extra_graphs=[(Graph("wrong.onnx", "fp16", 0.001), with_wrong_scores())])
    failure, summary = build_engine(bundle)
    assert "wrong.onnx does not reproduce the source model" in failure
    assert "built model.onnx" in summary


def test_a_folder_that_cannot_take_the_engine_fails_before_the_build(bundle, on_orin, monkeypatch):
    (bundle.path / "engines").touch()
    monkeypatch.setattr(building, "run_worker", lambda *_: pytest.fail("the build started"))
    with pytest.raises(EngineError, match="cannot be saved"):
        build_engine(bundle)


def test_when_every_engine_is_wrong_none_is_kept(bundle, on_orin, monkeypatch):
    monkeypatch.setattr(
        sys.modules[__name__], "HostExecutor", lambda gpu, _, real=HostExecutor: real(gpu, with_wrong_scores())
    )
    with pytest.raises(EngineError, match="does not reproduce"):
        build_if_possible(bundle)
    assert not list(bundle.path.glob("engines/*.engine"))


@pytest.mark.parametrize(("int8_ms", "verdict"), [(1.0, "FP16 2.00 ms."), (3.0, "INT8 is not the faster")])
def test_int8_is_timed_against_fp16(tmp_path, on_orin, monkeypatch, int8_ms, verdict):
    graphs = [(Graph(f"{kind}.onnx", kind, 0.0), locator().model.SerializeToString()) for kind in ("int8", "fp16")]
    times = {"int8": int8_ms, "fp16": 2.0}
    monkeypatch.setattr(worker, "try_out", lambda *job: replace(TRIAL, network_ms=times[job[-1].precision]))
    assert verdict in build_engine(toy_bundle(tmp_path / "toy", extra_graphs=graphs))[-1]


def test_a_missing_engine_is_built_once_with_the_reason_logged(bundle, on_orin, caplog):
    add_engine(bundle, store.Target(ORIN, "TensorRT 10.16.2"))
    with caplog.at_level(logging.WARNING, "edgekit"):
        built = usable_engine(bundle, ORIN, build=True)
    assert "was built by TensorRT 10.16.2, and this is TensorRT 10.3.0" in caplog.text
    assert usable_engine(bundle, ORIN, build=False) == built


def test_a_read_only_bundle_keeps_its_engine_in_the_users_cache(bundle, on_orin, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root can write anywhere
    built = usable_engine(bundle, ORIN, build=True)
    assert built.path.is_relative_to(os.environ["EDGEKIT_CACHE"])
    assert usable_engine(bundle, ORIN, build=False) == built
    built.path.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: None, "no engine yet"),
        (lambda b: add_engine(b, replace(TARGET, tensorrt="TensorRT 8.6.2")), "built by TensorRT 8.6.2"),
        (lambda b: add_engine(b, replace(TARGET, gpu=replace(ORIN, multiprocessors=8))), "8 multi.*16 multi"),
        (lambda b: add_engine(b).write_bytes(b"a real"), "cut off"),
        (lambda b: add_engine(b).write_bytes(b""), "is empty"),
        (lambda b: add_engine(b).write_bytes(b.read("model.onnx")), "an ONNX file"),
        (lambda b: add_engine(b).with_suffix(".json").unlink(), "no readable record"),
        (lambda b: add_engine(b, trial=None), "never been verified"),
    ],
)
def test_an_engine_that_does_not_fit_is_refused_before_tensorrt_sees_it(bundle, on_orin, spoil, message):
    spoil(bundle)
    with pytest.raises(EngineError, match=f"{message}.*edgekit build"):
        usable_engine(bundle, ORIN, build=False)


def test_an_engine_of_other_weights_is_refused(bundle, tmp_path):
    add_engine(bundle)
    assert isinstance(store.find(bundle, TARGET), store.Engine)
    other = toy_bundle(tmp_path / "other", locator(width=32))
    (bundle.path / "engines").rename(other.path / "engines")
    assert "another model" in store.find(other, TARGET)


def test_the_workspace_fits_the_free_memory(tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal:  3578000 kB\nMemFree:  100 kB\nMemAvailable:    2097152 kB\n")
    assert workspace_for(available_memory(tmp_path / "meminfo")) == 1 << 30


@pytest.mark.tensorrt
def test_a_real_engine_is_verified_and_loads_in_bare_tensorrt(bundle):
    assert "Self-test PASS" in build_engine(bundle)[-1]
    assert run_cli("verify", bundle.path)[0] == 0
    with edgekit.Detector(bundle, build=False) as detector:
        assert detector.device == "cuda"
        assert detector(picture(96, 64, red=(5, 5, 30, 30))).xyxy.tolist() == [[5, 5, 30, 30]]
    tensorrt = library.load_tensorrt()
    runtime = tensorrt.api.Runtime(tensorrt.logger)
    assert runtime.deserialize_cuda_engine(next(bundle.path.glob("engines/*.engine")).read_bytes())
