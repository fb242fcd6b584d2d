"""ONNX Runtime 1.19 to 1.26 abort on ARM while cores are switched off, as they are in a Jetson's lower power modes.

An abort cannot be caught, and whether it comes depends on the build and on which cores are off. So a child process
tries first.
"""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

from edgekit.device.children import child_environment
from edgekit.device.jetson import ROOT, find_jetson, read
from edgekit.errors import EdgekitError

_CPUS = "sys/devices/system/cpu"
# Some versions abort on import, and others in their first session. A core dump of that would only be litter.
_TRIAL = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime
onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
"""
# Versions from 1.27 on have no wheels for Python 3.10.
_WORKING_VERSION = "onnxruntime==1.18.1" if sys.version_info < (3, 11) else "onnxruntime>=1.27"


class OfflineCoresError(EdgekitError):
    """ONNX Runtime would abort this process."""


@functools.cache
def has_offline_cores(root: Path = ROOT) -> bool:
    """Only ARM counts: ONNX Runtime copes with offline cores on other processors."""
    present, online = (read(root / _CPUS / name) for name in ("present", "online"))
    return platform.machine() == "aarch64" and present != online


def check_onnxruntime(root: Path = ROOT) -> None:
    """Call this before anything that imports ONNX Runtime, as onnxsim does."""
    if has_offline_cores(root) and _aborts():
        raise OfflineCoresError(
            "This version of ONNX Runtime crashes while CPU cores are switched off. Converting and the device 'cpu'"
            f" need it; running a bundle on the GPU does not. {_switch_on(root)}, or leave the cores off and run"
            f" `pip install '{_WORKING_VERSION}'`."
        )


def _switch_on(root: Path) -> str:
    jetson = find_jetson(root)
    if not jetson:
        return f"Run `sudo chcpu --enable {read(root / _CPUS / 'present').strip()}`"
    if mode := jetson.fastest_mode:
        return f"Run `{mode.command}` for the mode {mode.name} and let it reboot"
    return "On the host, run `sudo nvpmodel -m ID` for a mode with all cores in /etc/nvpmodel.conf and let it reboot"


@functools.cache
def _aborts() -> bool:
    from edgekit.sample import MODEL

    command = [sys.executable, "-c", _TRIAL, str(MODEL)]
    trial = subprocess.run(command, cwd=os.sep, env=child_environment(), capture_output=True, check=False)
    return trial.returncode < 0
