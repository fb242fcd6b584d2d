"""Checking the facts about a machine for combinations that are known to fail."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from edgekit.backends.onnx_runtime import OfflineCoresError
from edgekit.device.jetson import Jetson
from edgekit.doctor.facts import Facts

_MEMORY_FOR_A_BUILD = 2 << 30
_SYSTEM_VENV = "/usr/bin/python3 -m venv --system-site-packages .venv  # then upgrade its pip, and install edgekit"


@dataclass(frozen=True)
class Finding:
    """One line of doctor's output, with the command that fixes it if something is wrong."""

    topic: str
    text: str
    status: Literal["ok", "advice", "problem"] = "ok"
    fix: str | None = None


def examine(facts: Facts) -> list[Finding]:
    """Return a finding for each topic, in the order in which they are shown."""
    return [
        Finding("edgekit", f"{facts.edgekit}, Python {facts.python}"),
        *(_board(facts.jetson) if facts.jetson else ()),
        *_gstreamer(facts),
        _gpu(facts),
        _tensorrt(facts),
        *([_cupy(facts)] if "cupy" in facts.libraries else ()),
        _numpy(facts),
        _opencv(facts),
        _onnxruntime(facts),
        _converter(facts),
        *_memory(facts),
        _plugins(facts),
    ]


def _board(jetson: Jetson) -> Iterator[Finding]:
    yield Finding("Module", jetson.module or "a Jetson whose name this container hides")
    yield _jetpack(jetson)
    yield _power_mode(jetson)
    if jetson.has_decoder:
        yield Finding("Hardware decoder", "nvv4l2decoder")
    else:
        yield Finding("Hardware decoder", "missing", "problem", "sudo apt install nvidia-l4t-gstreamer")


def _jetpack(jetson: Jetson) -> Finding:
    text = f"{jetson.jetpack or 'not known'} (L4T {jetson.l4t or 'not known'})"
    if jetson.jetpack and jetson.jetpack < "6.1":
        return Finding("JetPack", f"{text} is too old", "problem", "Flash JetPack 6.1 or later with SDK Manager")
    if len(jetson.package_releases) > 1:
        text += f", with packages of L4T {' and '.join(jetson.package_releases)}"
    # Installing nvidia-jetpack mixes patch versions on a sound board. Two minor versions are a half-done upgrade.
    if len({release.rpartition(".")[0] for release in jetson.package_releases}) > 1:
        fix = "Finish the upgrade as the board's maker describes, or flash it again. Some makers forbid apt's upgrades"
        return Finding("JetPack", f"{text} mixed", "problem", fix)
    return Finding("JetPack", text)


def _power_mode(jetson: Jetson) -> Finding:
    text = ", GPU ".join(filter(None, [jetson.power_mode or "not known", jetson.gpu_clock]))
    fastest = jetson.fastest_mode
    if fastest and jetson.power_mode and jetson.power_mode != fastest.name:
        fix = f"{fastest.command}  # let it reboot if it asks; after each boot: sudo jetson_clocks"
        return Finding("Power mode", f"{text}; {fastest.name} is faster", "advice", fix)
    return Finding("Power mode", text)


def _gstreamer(facts: Facts) -> Iterator[Finding]:
    if facts.has_gstreamer:
        yield Finding("GStreamer", "its Python bindings (gi) load")
    elif facts.has_gstreamer is not None:
        text = "its Python bindings (gi) do not load, so video is decoded on the CPU and CSI cameras do not work"
        yield Finding("GStreamer", text, "advice", "sudo apt install python3-gi gir1.2-gstreamer-1.0")


def _gpu(facts: Facts) -> Finding:
    if facts.gpu_error:
        fix = 'sudo usermod -aG video,render "$USER"  # then log in again' if facts.jetson else "nvidia-smi"
        return Finding("GPU", facts.gpu_error, "problem", fix)
    return Finding("GPU", str(facts.gpu or "none: bundles are made here, and run on the CPU"))


def _tensorrt(facts: Facts) -> Finding:
    library = facts.libraries["tensorrt"]
    if not library.error:
        return Finding("TensorRT", f"{'TensorRT-RTX ' * (library.module == 'tensorrt_rtx')}{library.version}")
    cause = library.error.removeprefix("edgekit.errors.EngineError: ").split(". ")[0]
    if facts.jetson and facts.isolated:
        return Finding("TensorRT", f"{cause}: this environment hides JetPack's packages", "problem", _SYSTEM_VENV)
    if facts.jetson:
        package = "nvidia-l4t-dla-compiler" if "libnvdla_compiler" in cause else "nvidia-jetpack"
        return Finding("TensorRT", cause, "problem", f"sudo apt install {package}")
    return Finding("TensorRT", cause, "problem", "pip install tensorrt") if facts.gpu else Finding("TensorRT", "none")


def _cupy(facts: Facts) -> Finding:
    if facts.jetson:
        fix = f"pip install 'cupy-cuda{12 if _on_jetpack_6(facts) else 13}x<14'"
    else:
        fix = "pip install 'cupy-cuda13x[ctk]'  # or cupy-cuda12x, for the CUDA version that nvidia-smi shows"
    cupy, numpy = facts.libraries["cupy"], facts.libraries["numpy"]
    if cupy.release >= (14,) and numpy.release < (2,):
        return Finding("CuPy", f"{cupy.version} needs NumPy 2", "problem", fix)
    if cupy.error:
        return Finding("CuPy", cupy.error.rpartition("but CuPy ")[2].partition(". Install")[0], "problem", fix)
    return Finding("CuPy", cupy.version)


def _numpy(facts: Facts) -> Finding:
    numpy = facts.libraries["numpy"]
    if _on_jetpack_6(facts) and numpy.release >= (2,):
        text = f"{numpy.version} breaks JetPack 6's OpenCV, and corrupts plugin fields in TensorRT 10.3"
        return Finding("NumPy", text, "problem", "pip install 'numpy<2' 'cupy-cuda12x<14'")
    return _check_loads(facts, "NumPy", "numpy", "pip install --force-reinstall numpy")


def _opencv(facts: Facts) -> Finding:
    opencv = facts.libraries["cv2"]
    if not facts.jetson:
        return _check_loads(facts, "OpenCV", "cv2", "pip install --force-reinstall opencv-python-headless")
    if not opencv.error and not opencv.path.startswith("/usr/lib/"):
        fix = "pip uninstall opencv-python opencv-python-headless"
        return Finding("OpenCV", f"{opencv.version} is not JetPack's build, which it hides", "advice", fix)
    fix = "sudo apt install nvidia-opencv && pip install 'numpy<2'"
    return _check_loads(facts, "OpenCV", "cv2", _SYSTEM_VENV if facts.isolated else fix)


def _onnxruntime(facts: Facts) -> Finding:
    if message := _offline_cores_message(facts, "onnxruntime"):
        text, _, fix = message.rpartition(". ")
        return Finding("ONNX Runtime", text, "advice" if facts.gpu else "problem", fix)
    return _check_loads(facts, "ONNX Runtime", "onnxruntime", "pip install onnxruntime")


def _converter(facts: Facts) -> Finding:
    if _offline_cores_message(facts, "onnx"):
        return Finding("Converter", "installed, but needs ONNX Runtime", "advice")
    return _check_loads(facts, "Converter", "onnx", "pip install '.[convert]'  # in edgekit's checkout", "advice")


def _offline_cores_message(facts: Facts, name: str) -> str:
    return (facts.libraries[name].error or "").partition(f"{OfflineCoresError.__name__}: ")[2]


def _memory(facts: Facts) -> Iterator[Finding]:
    if facts.free_memory is None:
        return
    free = f"{facts.free_memory / 2**30:.1f} GiB"
    if facts.jetson and facts.free_memory < _MEMORY_FOR_A_BUILD:
        yield Finding(
            "Free memory", f"{free}, which a build can run out of", "advice", "sudo init 3  # stops the desktop"
        )
    else:
        yield Finding("Free memory", free)


def _plugins(facts: Facts) -> Finding:
    if facts.has_plugins or not facts.jetson:
        return Finding("Plugin library", "built" if facts.has_plugins else "not built")
    fix = "sudo apt install nvidia-jetpack-dev && pip install --force-reinstall --no-deps .  # in edgekit's checkout"
    return Finding("Plugin library", "not built, so nonstandard layers run as slower standard ones", "advice", fix)


def _check_loads(
    facts: Facts, topic: str, name: str, fix: str, status: Literal["advice", "problem"] = "problem"
) -> Finding:
    library = facts.libraries[name]
    if library.error:
        return Finding(topic, f"does not load: {library.error}", status, fix)
    return Finding(topic, library.version)


def _on_jetpack_6(facts: Facts) -> bool:
    return bool(facts.jetson and facts.jetson.extra == "jetpack6")
