"""Starting a child Python process, and explaining how it failed.

Native code that can crash runs in a child. multiprocessing is not used, since it would run the user's script again.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_KILLED = -9  # by SIGKILL, which is how Linux ends a process when memory runs out


def start_python(
    code: str,
    *arguments: str | Path,
    env: Mapping[str, str] = os.environ,
    other_python: str | None = None,
    **options: Any,
) -> subprocess.Popen[Any]:
    """Start a Python that runs `code`, with `arguments` in its `sys.argv[1:]`. `options` go to `subprocess.Popen`.

    The child finds the same packages as this process, and none in its own working folder. `other_python` names another
    interpreter, which finds edgekit and its own packages.
    """
    if other_python:
        python, first_paths = [other_python, "-E"], [_PACKAGE_PARENT]
    else:
        python, first_paths = [sys.executable], []
        env = {**env, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    prelude = f"import sys; sys.path[:] = [*{first_paths!a}, *filter(None, sys.path)]\n"
    return subprocess.Popen([*python, "-c", prelude + code, *arguments], env=env, **options)


def run_python(
    code: str, *arguments: str | Path, timeout: float | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run a child of `start_python` to its end, and return its exit status and output.

    Raises:
        subprocess.TimeoutExpired: It ran for more than `timeout` seconds, and was killed.
    """
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_python(code, *arguments, text=True, errors="replace", **options) as child:
        try:
            output, errors = child.communicate(timeout=timeout)
        finally:
            child.kill()  # which does nothing to a child that has ended
    return subprocess.CompletedProcess(child.args, child.returncode, output, errors)


def describe_exit(status: int) -> str:
    """Say how a process with this nonzero exit status ended, in words that follow its name: "crashed (Aborted)"."""
    if status == _KILLED:
        return "was killed, most likely for lack of memory; close other programs or add swap"
    return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit code {status}'})"


def describe_failure(child: subprocess.CompletedProcess[str]) -> str:
    """Say why a child of `run_python` failed: its exception, or else how it ended."""
    last_line = child.stderr.strip().rpartition("\n")[2]
    return last_line if child.returncode > 0 and last_line else f"it {describe_exit(child.returncode)}"
