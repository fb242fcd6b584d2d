"""Trying each library in a process of its own, since a bad combination can crash whoever imports it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_TIMEOUT_SECONDS = 120

# Each sets `module`, after using what fails late.
_SCRIPTS = {
    "numpy": "import numpy as module",
    "cv2": "import cv2 as module, numpy; module.resize(numpy.zeros((2, 2), 'uint8'), (1, 1))",
    "onnxruntime": "from edgekit.backends.onnx_runtime import import_onnxruntime; module = import_onnxruntime()",
    "onnx": "from edgekit.backends.onnx_runtime import import_onnxruntime; import_onnxruntime();"
    " import onnx as module, onnx_ir, onnxsim",
    "cupy": "from edgekit.backends.cuda.gpu import Gpu, import_cupy; module = import_cupy(); Gpu()",
    "tensorrt": "from edgekit.backends.tensorrt.library import load_tensorrt; module = load_tensorrt().api",
}
_ANSWER = "import json; print(json.dumps([module.__name__, module.__version__, module.__file__]))"


@dataclass(frozen=True)
class Library:
    module: str
    version: str = ""
    path: str = ""
    error: str | None = None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.version.split(".")[:3] if part.isdigit())


def probe_libraries(with_gpu: bool) -> dict[str, Library]:
    names = [name for name in _SCRIPTS if with_gpu or name != "cupy"]
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(names, pool.map(_probe, names), strict=True))


def _probe(name: str) -> Library:
    command = [sys.executable, "-c", f"{_SCRIPTS[name]}; {_ANSWER}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Library(name, error=f"it did not load in {_TIMEOUT_SECONDS} s")
    if done.returncode:
        last_words = done.stderr.strip().splitlines()[-1:] if done.returncode > 0 else []
        return Library(name, error=last_words[0] if last_words else f"it crashed with signal {-done.returncode}")
    return Library(*json.loads(done.stdout.splitlines()[-1]))
