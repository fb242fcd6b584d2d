"""A conversion that is ended by a signal leaves nothing of the user's frames on disk."""

import os
import signal
import subprocess
import sys
import time

import pytest

from edgekit import sample
from edgekit.bundle import publishing, writer
from tests.conftest import ROOT
from tests.support.toys import toy_bundle
from tests.support.videos import write_video

# Converts or inspects until a stage has begun, says so, and waits there.
PAUSED = """
import signal, sys, time
from edgekit.compiler import inspection, pipeline
from edgekit.compiler.options import ConvertOptions

command, stage, model, video, output = sys.argv[1:]
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

def pause(now, done=1, total=1):
    if now == stage and done:
        print("paused", flush=True)
        time.sleep(300)

pipeline.build_if_possible = lambda *_: pause("Building the engine")
if command == "inspect":
    inspection.inspect(model, ConvertOptions(calib=video, progress=pause))
else:
    pipeline.convert(model, output, ConvertOptions("fp32", video, keep_frames=2, progress=pause))
"""

# Replaces a bundle, and is killed before it removes the old one.
REPLACING = """
import os, sys
from edgekit.bundle import publishing

with publishing(sys.argv[1]) as draft:
    (draft / "new").touch()
    sys.addaudithook(lambda event, _: event == "shutil.rmtree" and os.kill(os.getpid(), 9))
"""

# Is killed, and leaves a forked child that lives until its input ends.
FORKING = """
import os, sys
from edgekit.bundle import publishing

with publishing(sys.argv[1]) as draft:
    (draft / "frames").touch()
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    frames = [sample.scene(seed, 320, 192).image for seed in range(6)]
    return write_video(tmp_path_factory.mktemp("camera") / "gate.avi", frames)


def left_in(folder, expected=()):
    """What is there once the removal of a draft has had its time."""
    deadline = time.monotonic() + 20
    while (left := sorted(set(os.listdir(folder)) - set(expected))) and time.monotonic() < deadline:  # noqa: PTH208
        time.sleep(0.02)
    return left


@pytest.mark.parametrize(
    ("command", "stage", "number"),
    [
        ("convert", "Picking frames", signal.SIGTERM),
        ("convert", "Recognising the head", signal.SIGKILL),
        ("convert", "Building the engine", signal.SIGKILL),
        ("inspect", "Recognising the head", signal.SIGHUP),
    ],
)
def test_a_signal_to_the_whole_group_leaves_no_file(tmp_path, video, command, stage, number):
    arguments = [sys.executable, "-c", PAUSED, command, stage, sample.MODEL, video, tmp_path / "gate.edgekit"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment, cwd=ROOT, start_new_session=True) as run:
        try:
            assert run.stdout.readline() == b"paused\n"
            holds_frames = any(tmp_path.glob("*/selftest.npz"))
        finally:
            os.killpg(run.pid, number)
    assert (run.returncode, holds_frames) == (-number, stage == "Building the engine")
    assert left_in(tmp_path) == []


def test_a_kill_just_after_a_bundle_is_replaced_does_not_leave_the_old_one(tmp_path):
    old = toy_bundle(tmp_path / "gate.edgekit")
    assert subprocess.run([sys.executable, "-c", REPLACING, old.path], cwd=ROOT).returncode == -signal.SIGKILL
    assert left_in(tmp_path, ["gate.edgekit"]) == []
    assert (old.path / "new").exists()


def test_a_forked_child_does_not_keep_the_draft_and_its_name_stays_text(tmp_path):
    (tmp_path / "kept").touch()
    arguments = [sys.executable, "-c", FORKING, tmp_path / "a \"b\" $(c) 'd' *"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, cwd=ROOT) as run:
        assert run.wait() == -signal.SIGKILL
        assert left_in(tmp_path, ["kept"]) == []
    assert (tmp_path / "kept").exists()


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/absent"])
def test_publishing_needs_no_second_python_and_no_shell(tmp_path, monkeypatch, shell):
    monkeypatch.setattr(sys, "executable", "")  # as in an embedded interpreter
    monkeypatch.setattr(writer, "_REMOVER", (shell, *writer._REMOVER[1:]))
    with pytest.raises(KeyboardInterrupt), publishing(tmp_path / "interrupted"):
        raise KeyboardInterrupt
    with publishing(tmp_path / "whole") as draft:
        (draft / "file").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "whole"]
