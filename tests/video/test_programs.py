"""`edgekit detect` on cameras, and the examples, as processes."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgekit.errors import InputError
from edgekit.video.saving import ResultSaver
from edgekit.video.video_file import Video
from tests.support.backends import ON_A_GPU
from tests.support.cli import run_cli
from tests.support.toys import picture
from tests.video.rig import PASSWORD, PATIENCE, numbered, own_port, write_clip

ROOT = Path(__file__).parents[2]

# A shell that runs tests in the background has them ignore Ctrl-C, and the example takes no device.
RUN = """
import runpy, signal, sys
import edgekit
signal.signal(signal.SIGINT, signal.default_int_handler)
backend, *sys.argv = sys.argv[1:]
if backend:
    from tests.support.backends import detector_on
    detector = detector_on(backend, sys.argv[1])
    edgekit.Detector = lambda *_, **__: detector
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextmanager
def running(script, *arguments, backend="", stderr=subprocess.PIPE, **settings):
    command = [sys.executable, "-c", RUN, backend, script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, cwd=ROOT, **settings) as process:
        watchdog = threading.Timer(3 * PATIENCE, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def detecting(toy, *arguments, **settings):
    return running("edgekit/__main__.py", "detect", toy.path, *arguments, "--device=cpu", "--timeout=60", **settings)


def frames_in(path):
    with Video(path) as video:
        return list(video.pictures())


def test_ctrl_c_leaves_a_playable_video_of_each_camera_and_no_password(toy, server, tmp_path):
    cameras = [server.locked(server.camera()), server.camera(), server.locked(server.camera(), "s3cr3t-but-wrong")]
    records, notes = [], []

    def take(line):
        if line.startswith("{"):
            records.append(json.loads(line))
        elif line.strip():
            notes.append(line.strip())

    settings = {"stderr": subprocess.STDOUT, "start_new_session": True}
    with detecting(toy, *cameras, "--json", "--save", tmp_path, **settings) as process:
        while not notes or sum(count >= 5 for count in Counter(one["source"] for one in records).values()) < 2:
            take(next(process.stdout))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        for line in process.stdout:
            take(line)
        assert process.wait() == 130
    warning, summary = notes
    assert "is down, and is tried again" in warning
    assert summary.endswith(f"saved in {tmp_path}")
    assert all(record["detections"][0]["name"] == "red" and record["age"] >= 0 for record in records)
    saved = [frames_in(path) for path in tmp_path.iterdir()]
    assert len(saved) == 2
    assert len(records) - sum(map(len, saved)) in (0, 1)
    assert saved[0][0].to_bgr()[48, 30:66, 1].min() > 60  # the box's green edge
    assert PASSWORD[:6] not in f"{records} {notes} {list(tmp_path.iterdir())}"


def test_a_video_plays_even_if_the_process_is_killed(toy, server, tmp_path):
    with detecting(toy, server.camera(), "--save", tmp_path) as process:
        assert len(list(islice(process.stdout, 50))) == 50
    assert len(frames_in(*tmp_path.iterdir())) >= 5


def test_a_camera_that_never_works_is_one_message(toy):
    with own_port() as url:
        outcome = run_cli("detect", toy.path, url.replace("//", "//admin:hunter2@"), "--device=cpu", "--timeout=60")
        swapped = run_cli("detect", url.replace("//", "//admin:hunter2@"), toy.path)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert outcome.err.startswith(f"Error: {url} gives no video.")
    assert (swapped.code, "model first" in swapped.err, "hunter2" in swapped.err) == (1, True, False)


def test_a_terminal_shows_progress_while_results_go_to_a_pipe(toy, tmp_path):
    clip, shown = write_clip(tmp_path / "a.mp4", [numbered(0)] * 7), b""
    terminal, stderr = pty.openpty()
    settings = {"stderr": stderr, "env": os.environ | {"TERM": "xterm", "COLUMNS": "300"}}
    with (
        detecting(toy, clip, "--json", **settings) as process,
        os.fdopen(terminal, "rb", 0) as screen,
        suppress(OSError),
    ):
        os.close(stderr)
        while text := screen.read(4096):
            shown += text
        process.wait()
    assert b"7/7" in shown


def test_a_recording_keeps_true_times_and_another_size_starts_a_new_file(tmp_path):
    saver, times = ResultSaver(tmp_path), [500.0, 500.1, 502.5, 502.6]
    for time in times:
        saver.save_frame("door", Path("door"), np.zeros((63, 95, 3), np.uint8), time)
    saver.save_frame("door", Path("door"), np.zeros((32, 48, 3), np.uint8), 503)
    saver.close()
    first, second = frames_in(tmp_path / "door.mp4"), frames_in(tmp_path / "door-2.mp4")
    assert [one.time + 500 for one in first] == pytest.approx(times, abs=1e-3)
    assert [one.size for one in (first[0], *second)] == [(96, 64), (48, 32)]


def test_the_multi_camera_example(toy, server, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", [numbered(0)] * 2 + [picture(96, 64)])
    awaited = {"door sees {'red': 1}", "yard is down", "test sees {'red': 1}", "test sees {}"}
    with own_port() as dead:
        (cameras := tmp_path / "cameras.txt").write_text(f"door={server.camera()}\nyard = {dead}\ntest={clip.name}")
        with running("examples/cameras.py", toy.path, cameras, backend="cpu") as process:
            while awaited:
                line = next(process.stdout)
                awaited = {start for start in awaited if not line.startswith(start)}
            process.send_signal(signal.SIGINT)
            assert process.stdout.read().endswith("test: 3 frames, 0 dropped, 0 outages\n")
            assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize("backend", ON_A_GPU)
def test_the_pycuda_example(toy, tmp_path, backend):
    pytest.importorskip("pycuda")
    # Too dark for the model until the example's kernel has run.
    cv2.imwrite(str(path := tmp_path / "night.png"), picture(96, 64, red=(5, 5, 30, 30)) // 3)
    with running("examples/with_pycuda.py", toy.path, path, backend=backend) as process:
        out, err = process.communicate()
    assert (out, process.returncode) == (f"{path} red [5, 5, 30, 30]\n", 0), err


@pytest.mark.parametrize(("share", "least"), [(0.001, 0), (0.1, 0), (0.6, 10), (0.9999, 30)])
def test_a_full_disk_leaves_a_video_that_plays_or_none(tmp_path, share, least):
    frames = np.random.default_rng(0).integers(0, 256, (45, 64, 96, 3), np.uint8)

    def record(folder):
        with closing(ResultSaver(folder)) as saver:
            for number, frame in enumerate(frames):
                saver.save_frame("door", Path("door"), frame, number / 10)

    record(tmp_path / "whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * (tmp_path / "whole/door.mp4").stat().st_size), limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write to"):
            record(tmp_path / "cut")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    counts = [len(frames_in(path)) for path in (tmp_path / "cut").iterdir()]
    assert counts[0] >= least if least else counts == []
