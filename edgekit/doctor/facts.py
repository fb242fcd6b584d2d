"""Gathering what the checks judge."""

import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from edgekit.backends.plugins import builtin_library
from edgekit.device import GpuModel, available_memory, find_gpu
from edgekit.device.jetson import Jetson, find_jetson, read
from edgekit.doctor.probes import Library, probe_libraries
from edgekit.errors import EngineError


@dataclass(frozen=True)
class Facts:
    edgekit: str
    python: str
    isolated: bool  # a virtual environment that cannot see the system's packages
    jetson: Jetson | None
    gpu: GpuModel | None
    gpu_error: str | None
    libraries: dict[str, Library]
    free_memory: int | None
    has_plugins: bool
    has_gstreamer: bool | None  # its Python bindings; None where they were not tried


def gather() -> Facts:
    try:
        gpu, gpu_error = find_gpu(), None
    except EngineError as error:
        gpu, gpu_error = None, str(error)
    jetson, libraries = find_jetson(), probe_libraries(with_gpu=gpu is not None)
    return Facts(
        metadata.version("edgekit"),
        f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "include-system-site-packages = false" in read(Path(sys.prefix, "pyvenv.cfg")),
        jetson,
        gpu,
        gpu_error,
        libraries,
        available_memory(),
        builtin_library() is not None,
        _has_gstreamer() if jetson and not libraries["numpy"].error else None,
    )


def _has_gstreamer() -> bool:
    from edgekit.video.decoders.process import has_gstreamer  # which imports NumPy

    return has_gstreamer()
