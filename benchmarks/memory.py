"""The peak memory of a command together with its child processes."""

import os
import subprocess
import time
from contextlib import suppress

import psutil

_INTERVAL_SECONDS = 0.005


def peak_megabytes(command):
    """The largest sampled sum of the resident sizes, or the kernel's exact peak of one process where that is more."""
    child = subprocess.Popen(command)
    process, peak = psutil.Process(child.pid), 0
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
        time.sleep(_INTERVAL_SECONDS)
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    assert child.returncode == 0
    return max(peak, ended[2].ru_maxrss * 1024) / 1e6


def limit_for(model):
    """The megabytes that converting this file may take."""
    return 8 * model.stat().st_size / 1e6 + 500
