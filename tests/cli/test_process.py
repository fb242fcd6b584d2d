"""What only a real process shows."""

import signal
import subprocess
import sys
from importlib.metadata import version

import cv2
import numpy as np
import pytest

from tests.support.cli import run_cli
from tests.support.toys import picture

NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
WITHOUT_EXTRAS = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it as ignored
sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxsim", "torch", "yaml", "faster_coco_eval"]))
from edgekit.cli import main
main()
"""


def start(*arguments):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def long_job(toy, tmp_path):
    """It prints more than a pipe holds, so it is still running when its first line has been read."""
    cv2.imwrite(str(path := tmp_path / "a.png"), picture(96, 64, red=(0, 0, 9, 9)))
    with start("detect", toy, *[path] * 2000, "--json", "--device", "cpu") as process:
        assert '"red"' in process.stdout.readline()
        yield process


def test_a_closed_pipe_ends_quietly(long_job):
    long_job.stdout.close()
    assert long_job.stderr.read() == ""


def test_ctrl_c_ends_quietly(long_job):
    long_job.send_signal(signal.SIGINT)
    assert (long_job.communicate()[1].strip(), long_job.returncode) == ("", 130)


def test_a_missing_extra_is_named(toy):
    process = start("eval", toy, "--images", ".")
    assert process.communicate()[1].strip().endswith("Run `pip install 'edgekit[convert]'`.")
    assert process.returncode == 1


def test_a_damaged_video_is_one_message(toy, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(bytes(5000))
    assert start("detect", toy, path, "--device", "cpu").communicate()[1].count("\n") == 1


def test_the_command_line_loads_nothing_heavy():
    check = "import sys, edgekit.cli; sys.exit(bool({'numpy', 'cv2', 'onnx', 'onnxruntime'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_version():
    assert run_cli("--version") == (0, f"edgekit {version('edgekit')}\n", "")


def test_an_environment_without_opencv_is_sent_to_the_doctor(toy):
    script = "import sys; sys.modules['cv2'] = None; from edgekit.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "verify", toy], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "edgekit doctor" in done.stderr) == (1, 1, True)


@pytest.mark.parametrize("arguments", ["--version", "--help", "detect TOY IMAGE", "detect TOY IMAGE --json"])
def test_a_full_standard_output_is_one_message(toy, tmp_path, arguments):
    cv2.imwrite(str(path := tmp_path / "a.png"), picture(96, 64))
    words = [{"TOY": toy, "IMAGE": path}.get(word, word) for word in arguments.split()]
    with (tmp_path / "out").open("w") as out:
        done = with_room(0, *words, *["--device=cpu"] * (len(words) > 1), stdout=out)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("Error: Cannot write the output")


def test_a_full_disk_leaves_no_cut_picture(toy, tmp_path):
    cv2.imwrite(str(path := tmp_path / "a.jpg"), NOISE)
    done = with_room(999, "detect", toy, path, "--device=cpu", "--save", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n"), list((tmp_path / "out").iterdir())) == (1, 1, [])


def with_room(size, *arguments, stdout=subprocess.DEVNULL):
    """No file may grow past this size, which fails as a full disk does."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    command = [sys.executable, "-B", "-c", limit + WITHOUT_EXTRAS, *map(str, arguments)]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
