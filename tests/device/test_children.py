"""Child processes find this process's packages, and their failures are explained."""

import subprocess
import sys

import pytest

from edgekit.device.children import describe_failure, run_python


@pytest.mark.parametrize(("other_python", "expected"), [(None, "True"), (sys.executable, "False")])
def test_a_child_finds_our_packages_and_none_in_its_working_folder(tmp_path, monkeypatch, other_python, expected):
    for name in ("on_our_path", "in_its_folder"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "on_our_path")
    code = "from importlib.util import find_spec; print(*(bool(find_spec(name)) for name in sys.argv[1:]))"
    names = "edgekit", "on_our_path", "in_its_folder"
    child = run_python(code, *names, cwd=tmp_path / "in_its_folder", other_python=other_python)
    assert child.stdout.split() == ["True", expected, "False"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise OSError('no such library')", "OSError: no such library"),
        ("sys.exit(3)", "it crashed (exit code 3)"),
        ("import os; print('unrelated', file=sys.stderr); os.kill(os.getpid(), 9)", "it was killed, most likely for"),
    ],
)
def test_a_failure_is_explained(code, cause):
    assert describe_failure(run_python(code)).startswith(cause)


def test_a_child_that_hangs_is_ended():
    with pytest.raises(subprocess.TimeoutExpired):
        run_python("import time; time.sleep(600)", timeout=0.1)
