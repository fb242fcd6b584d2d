"""The refusal's logic, with a stand-in for ONNX Runtime. `make test-aarch64` meets the real abort."""

import functools
import platform

import pytest

from edgekit.backends import onnx_runtime
from edgekit.backends.onnx_runtime import OfflineCoresError, check_onnxruntime
from tests.support.jetson_trees import NANO_SUPER_MODES, jetson_tree, switch_cores_off, write

ON_IMPORT = "import os; os.abort()"
IN_A_SESSION = "import os\ndef InferenceSession(*arguments, **options): os.abort()"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(onnxruntime, processor="aarch64", online=8):
        monkeypatch.syspath_prepend(write(tmp_path / "packages", {"onnxruntime.py": onnxruntime}))
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(platform, "release", lambda: "5.15.148")
        monkeypatch.setattr(onnx_runtime, "_aborts", functools.cache(onnx_runtime._aborts.__wrapped__))
        return switch_cores_off(tmp_path / "root", online)

    return make


@pytest.mark.parametrize(
    ("onnxruntime", "board", "command"),
    [
        (ON_IMPORT, jetson_tree, "`sudo nvpmodel -m 0` for the mode MAXN and let it reboot"),
        (IN_A_SESSION, functools.partial(jetson_tree, modes=NANO_SUPER_MODES), "`sudo nvpmodel -m 2`"),
        (ON_IMPORT, functools.partial(jetson_tree, modes={}), "On the host, run `sudo nvpmodel -m ID`"),
        (ON_IMPORT, lambda root: root, "`sudo chcpu --enable 0-11`"),
    ],
    ids=["AGX", "Nano Super", "container", "no Jetson"],
)
def test_a_version_that_would_abort_is_refused_with_this_boards_command(machine, onnxruntime, board, command):
    with pytest.raises(OfflineCoresError, match="pip install 'onnxruntime") as refusal:
        check_onnxruntime(board(machine(onnxruntime)))
    assert command in str(refusal.value)


@pytest.mark.parametrize(
    ("setup", "trials"),
    [
        ({"onnxruntime": "def InferenceSession(*arguments, **options): pass"}, 1),
        ({"onnxruntime": "raise ImportError"}, 1),
        ({"onnxruntime": ON_IMPORT, "online": 12}, 0),
        ({"onnxruntime": ON_IMPORT, "processor": "x86_64"}, 0),
    ],
    ids=["a version that works", "another fault", "all cores on", "not ARM"],
)
def test_nothing_else_is_refused_and_a_child_tries_at_most_once(machine, setup, trials):
    root = jetson_tree(machine(**setup))
    check_onnxruntime(root)
    check_onnxruntime(root)
    assert onnx_runtime._aborts.cache_info().misses == trials
