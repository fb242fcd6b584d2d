"""The peak memory of a command together with its child processes, on Linux."""

import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

_INTERVAL_SECONDS = 0.02


def peak_megabytes(command):
    """The largest sampled sum of the resident sizes, or the kernel's exact peak of one process where that is more."""
    peak = 0
    with subprocess.Popen(command) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.Error, OSError):
                # Until a child has started its own program, it shows its parent's memory.
                others = [one for one in process.children(recursive=True) if one.cmdline() != process.cmdline()]
                family = [process, *others]
                peak = max(peak, sum(one.memory_info().rss for one in family), *map(_own_peak, family))
            time.sleep(_INTERVAL_SECONDS)
    assert child.returncode == 0
    assert peak
    return peak / 1e6


def limit_for(model):
    """The megabytes that converting this file may take."""
    return 8 * model.stat().st_size / 1e6 + 500


def _own_peak(process):
    """Not `ru_maxrss`, which starts at the peak of the process that started this one."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0
