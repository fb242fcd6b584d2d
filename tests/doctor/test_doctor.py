import json
import sys
from dataclasses import replace

import pytest

from edgekit.backends.cuda.gpu import Gpu
from edgekit.device import GpuModel
from edgekit.device.jetson import find_jetson
from edgekit.doctor import facts
from edgekit.doctor.facts import Facts, LibraryStatus
from edgekit.doctor.findings import examine
from edgekit.doctor.full_check import plugin_bundle
from edgekit.errors import EngineError
from edgekit.layers import LAYERS
from edgekit.runtime.loading import verify
from edgekit.video.decoders import process
from tests.support.cli import run_cli
from tests.support.jetson_trees import NANO_MODES, NANO_SUPER_MODES, jetson_tree

JETPACK_6 = {
    "numpy": "1.26.4",
    "cv2": "4.8.0",
    "onnxruntime": "1.23.2",
    "onnx": "1.23.2",
    "cupy": "13.6.0",
    "tensorrt": "10.3.0",
}
NO_TENSORRT = LibraryStatus(
    "tensorrt", error="edgekit.errors.EngineError: TensorRT is not installed for this Python. Run it."
)
CORES_OFF = LibraryStatus("onnxruntime", error="edgekit.OfflineCoresError: It crashes. Run `sudo nvpmodel -m 0`.")
NO_DLA_COMPILER = LibraryStatus(
    "tensorrt", error="TensorRT is installed but does not load: libnvdla_compiler.so: cannot open"
)


def problems_and_advice(root, tree=None, libraries=None, **changes):
    found = {name: LibraryStatus(name, version, f"/usr/lib/python3.10/{name}") for name, version in JETPACK_6.items()}
    jetson, orin = find_jetson(jetson_tree(root, **tree or {})), GpuModel("Orin", 87, 16, True)
    sound = Facts("0.1.0", "3.10.12", False, jetson, orin, None, found | (libraries or {}), 6 << 30, True, True)
    return {
        one.topic: f"{one.status}: {one.text} -> {one.fix}"
        for one in examine(replace(sound, **changes))
        if one.status != "ok"
    }


def test_a_jetsons_files_are_read(tmp_path):
    assert find_jetson(tmp_path) is None
    jetson = find_jetson(jetson_tree(tmp_path, "39.2.1", mode=2))
    assert (jetson.module, jetson.jetpack, jetson.l4t) == ("NVIDIA Jetson AGX Orin Developer Kit", "7.2", "39.2.1")
    assert (jetson.power_mode, jetson.gpu_clock) == ("MODE_30W", "306 to 1300 MHz")
    (tmp_path / "etc/nv_tegra_release").unlink()
    assert find_jetson(tmp_path).l4t == "39.2.1"


@pytest.mark.parametrize(
    "tree",
    [{}, {"kernel_l4t": "36.4.7"}, {"modes": NANO_MODES}, {"modes": NANO_SUPER_MODES, "mode": 2}],
    ids=["as flashed", "mixed patch versions", "with no MAXN", "in MAXN_SUPER"],
)
def test_a_sound_jetson_has_no_problem(tmp_path, tree):
    assert problems_and_advice(tmp_path, tree) == {}


@pytest.mark.parametrize(
    ("trouble", "topic", "said"),
    [
        ({"tree": {"l4t": "36.3.0"}}, "JetPack", "problem: 6.0 (L4T 36.3.0) is too old"),
        ({"tree": {"l4t": "32.7.4"}}, "JetPack", "problem: 4 (L4T 32.7.4) is too old"),
        ({"tree": {"kernel_l4t": "36.3.0"}}, "JetPack", "36.3.0 and 36.4.3 mixed -> Finish the upgrade as the board's"),
        ({"tree": {"mode": 2}}, "Power mode", "MAXN is faster -> sudo nvpmodel -m 0  # let it reboot"),
        ({"tree": {"modes": NANO_SUPER_MODES}}, "Power mode", "15W, GPU 306 to 1300 MHz; MAXN_SUPER is faster"),
        ({"tree": {"modes": NANO_MODES, "mode": 1}}, "Power mode", "15W is faster -> sudo nvpmodel -m 0"),
        ({"libraries": {"numpy": LibraryStatus("numpy", "2.2.6")}}, "NumPy", "-> pip install 'numpy<2'"),
        ({"libraries": {"cupy": LibraryStatus("cupy", "14.0.1")}}, "CuPy", "-> pip install 'cupy-cuda12x<14'"),
        ({"libraries": {"cv2": LibraryStatus("cv2", "4.12.0", "/app/.venv/cv2")}}, "OpenCV", "-> pip uninstall opencv"),
        ({"libraries": {"tensorrt": NO_TENSORRT}, "isolated": True}, "TensorRT", "venv --system-site-packages"),
        ({"libraries": {"tensorrt": NO_TENSORRT}}, "TensorRT", "-> sudo apt install nvidia-jetpack"),
        ({"libraries": {"tensorrt": NO_DLA_COMPILER}}, "TensorRT", "-> sudo apt install nvidia-l4t-dla-compiler"),
        ({"gpu": None, "gpu_error": "no driver"}, "GPU", "usermod -aG video"),
        ({"has_gstreamer": False}, "GStreamer", "-> sudo apt install python3-gi"),
        ({"libraries": {"onnxruntime": CORES_OFF}}, "ONNX Runtime", "advice: It crashes -> Run `sudo nvpmodel -m 0`"),
        ({"free_memory": 1 << 30}, "Free memory", "1.0 GiB"),
        ({"has_plugins": False}, "Plugin library", "nvidia-jetpack-dev"),
    ],
)
def test_each_known_trouble_comes_with_its_fix(tmp_path, trouble, topic, said):
    found = problems_and_advice(tmp_path, **trouble)
    assert list(found) == [topic]
    assert said in found[topic]


def test_a_missing_converter_is_not_blamed_on_onnx_runtime(tmp_path, monkeypatch):
    for name in ("onnx", "onnxruntime"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is absent')")
    monkeypatch.syspath_prepend(tmp_path)
    assert facts.probe_libraries(with_gpu=False)["onnx"].error == "ImportError: onnx is absent"


def test_a_library_that_crashes_on_import_is_reported(monkeypatch):
    monkeypatch.setattr(facts, "_PROBES", {"cv2": "import os; os.abort()"})
    assert facts.probe_libraries(with_gpu=False)["cv2"].error == "it crashed (Aborted)"


@pytest.mark.parametrize(
    ("gi", "status"),
    [("def require_version(*_): pass", "ok"), ("def require_version(*_): raise ValueError", "advice")],
    ids=["whole", "with no Gst"],
)
def test_gstreamers_bindings_are_tried_on_a_jetson(tmp_path, monkeypatch, gi, status):
    (tmp_path / "gi.py").write_text(gi)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(process, "has_gstreamer", process.has_gstreamer.__wrapped__)
    monkeypatch.setattr(facts, "find_jetson", lambda: find_jetson(jetson_tree(tmp_path)))
    monkeypatch.setattr(facts, "probe_libraries", lambda with_gpu: {name: LibraryStatus(name) for name in JETPACK_6})
    assert [one.status for one in examine(facts.gather_facts()) if one.topic == "GStreamer"] == [status]


def test_the_full_check_tries_each_precision_and_writes_one_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = run_cli("doctor", "--full", "--json")
    assert code == 0, out + err
    assert [path.name for path in tmp_path.iterdir()] == ["edgekit-doctor.json"]
    report = json.loads(out)
    assert report == json.loads((tmp_path / "edgekit-doctor.json").read_text())
    passed = {finding["topic"] for finding in report["findings"] if finding["status"] == "ok"}
    assert passed >= {"NumPy", "OpenCV", "Sample in FP32", "Sample in FP16", "Sample in INT8"}


def test_every_plugin_has_a_bundle_that_tries_it_first(tmp_path):
    for name in LAYERS:
        bundle = plugin_bundle(name, tmp_path / name)
        assert [graph.plugins for graph in bundle.manifest.graphs] == [("edgekit",), ()]
        assert verify(bundle, "cpu")[1].loss < 1e-3


@pytest.mark.parametrize(
    "source",
    [
        "raise ImportError('\\n=====\\nFailed to import CuPy.\\n=====\\n') from ImportError('libnvrtc.so.12: absent')",
        "from unittest.mock import Mock\ncuda = Mock()\ncuda.compiler.CompileException = KeyError\n"
        "RawModule = Mock(side_effect=RuntimeError('libnvrtc.so.12: absent'))",
    ],
    ids=["on import", "on compiling"],
)
def test_a_cupy_that_lacks_a_library_is_one_message_that_names_it(tmp_path, monkeypatch, source):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", None)
    del sys.modules["cupy"]
    with pytest.raises(EngineError, match=r"but CuPy [a-z ]+: libnvrtc.so.12: absent\. Install"):
        Gpu()
