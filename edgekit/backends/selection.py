"""Choosing the back end for a device. A GPU that cannot be used is an error, never a reason to use the CPU."""

import re

from edgekit.backends.backend import Backend
from edgekit.backends.onnx_runtime import OnnxRuntimeBackend
from edgekit.device import find_gpu
from edgekit.errors import EngineError, InputError


def default_backend(device: str) -> Backend:
    """Return the back end for "cpu", "cuda", "dla:N" or "auto", which is the GPU if there is one."""
    known = re.fullmatch(r"auto|cpu|cuda|dla:(\d)", str(device))
    if not known:
        raise InputError(f"The device {device!r} is not known. Use auto, cpu, cuda, or a DLA core such as dla:0.")
    if device != "cpu" and (gpu := find_gpu()):
        from edgekit.backends.tensorrt.tensorrt_backend import TensorRTBackend

        return TensorRTBackend(gpu, int(known[1]) if known[1] else None)
    if device not in ("auto", "cpu"):
        raise EngineError("There is no NVIDIA GPU here, or no driver for it. Use the device 'auto' or 'cpu'.")
    return OnnxRuntimeBackend()
