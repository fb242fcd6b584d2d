"""The GPU and free memory. The driver is asked directly, so a GPU is found even where CuPy or TensorRT is broken."""

import ctypes
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from edgekit.device.jetson import is_jetson
from edgekit.errors import EngineError

_STUB_LIBRARY, _NO_DEVICE, _NOT_INITIALIZED = 34, 100, 3
_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR = 16, 18, 75, 76


@dataclass(frozen=True)
class GpuModel:
    """What an engine is tied to. Memory is left out: boards of one model report slightly different amounts."""

    name: str
    capability: int  # 87 on Orin
    multiprocessors: int
    integrated: bool

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability}, {self.multiprocessors} multiprocessors)"


def find_gpu() -> GpuModel | None:
    """Return the first NVIDIA GPU, or None if there is none. Raise EngineError if there is one that does not work."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        status = driver.cuInit(0)
    except OSError:
        status = _STUB_LIBRARY
    if status in (_STUB_LIBRARY, _NO_DEVICE) and not is_jetson():
        return None
    if status == _NOT_INITIALIZED:
        raise EngineError("CUDA cannot start, as happens after a fork of a process that used it. Use the spawn method.")
    if status:
        raise EngineError(
            f"NVIDIA's driver does not start (CUDA error {status}). On a Jetson, join the video and render groups, and"
            " start containers with --runtime nvidia; elsewhere, check nvidia-smi. Or choose the device 'cpu'."
        )

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, 0)
        return value.value

    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), 0)
    capability = 10 * attribute(_MAJOR) + attribute(_MINOR)
    return GpuModel(name.value.decode(), capability, attribute(_MULTIPROCESSORS), bool(attribute(_INTEGRATED)))


def available_memory(meminfo: Path = Path("/proc/meminfo")) -> int | None:
    """Return the bytes that Linux could give out now. A Jetson's GPU draws on the same memory."""
    found = re.search(r"MemAvailable:\s*(\d+) kB", meminfo.read_text()) if meminfo.exists() else None
    return int(found[1]) << 10 if found else None
