"""`close` returns promptly, wherever a signal handler or Ctrl-C finds the watch."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import edgekit
from edgekit.video import watching
from edgekit.video.video_file import Video
from tests.video.rig import PATIENCE, numbered, write_clip

OURS = str(Path(watching.__file__).parent)


def interrupted(work, line, action):
    """Runs `action` before this line of the video package's code, as a signal handler would. False if there is none."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        lines += event == "line"
        if event == "line" and lines == line:
            action()
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines >= line


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("action", ["close the watch", "close the detector", "Ctrl-C"])
def test_at_every_line(toy, tmp_path, monkeypatch, action):
    monkeypatch.setattr(watching, "_JOIN_SECONDS", 10 * PATIENCE)  # a wait that only its deadline ends is a failure
    clip, tried = write_clip(tmp_path / "a.mp4", [numbered(0)] * 30), []

    def attempt(line):
        with edgekit.Detector(toy, device="cpu") as detector:
            events = detector.watch(clip)
            handler = {"close the watch": events.close, "close the detector": detector.close}.get(action, press_ctrl_c)
            reached = True
            with suppress(KeyboardInterrupt):
                reached = interrupted(lambda: (next(events, None), events.close()), line, handler)
            closer = threading.Thread(target=events.close, daemon=True)
            closer.start()
            closer.join()
            tried.append(not any(thread.name.endswith("a.mp4") for thread in threading.enumerate()))
        return reached

    def attempts():
        line = 1
        while attempt(line):
            line += 1
        tried.append("all")

    thread = threading.Thread(target=attempts, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert (tried[-1], all(tried), len(tried) > 50) == ("all", True, True)


def test_closing_does_not_wait_for_a_files_check(detector, tmp_path, monkeypatch):
    """After GStreamer, FFmpeg may read the whole file again and give no frame meanwhile."""
    started = threading.Event()

    def slow(video):
        for _ in video.decoded():
            started.set()
            time.sleep(1)
        yield from ()

    monkeypatch.setattr(Video, "pictures", slow)
    events = detector.watch(write_clip(tmp_path / "long.mp4", [numbered(0)] * 100))
    assert started.wait(PATIENCE)
    events.close()
    assert not any(thread.name.endswith("long.mp4") for thread in threading.enumerate())
