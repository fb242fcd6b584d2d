"""Clips with known content, a server that plays them, and ways to wait that do not depend on the machine's speed."""

import itertools
import json
import os
import pickle
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from edgekit.video.decoders.process import SYSTEM_PYTHON
from tests.support.toys import picture

USER, PASSWORD = "viewer", "s3cr3t !@#'\""
PATIENCE = 90  # seconds, after which a test has surely hung
_BITS = 10
_UNTAGGED = 2  # among FFmpeg's colour spaces


def numbered(number, size=(96, 64)):
    """A red box, which is the middle half of the frame, above the number's bits in dark grey."""
    width, height = size
    frame = picture(width, height, red=box_in(size))
    frame[-8:, : 8 * _BITS] = np.repeat([96 * (number >> bit & 1) for bit in range(_BITS)], 8)[:, None]
    return frame


def number_in(frame):
    return sum(int(frame[-4, 8 * bit + 4, 1] > 48) << bit for bit in range(_BITS))


def box_in(size):
    return size[0] // 4, size[1] // 4, size[0] * 3 // 4, size[1] * 3 // 4


def write_clip(
    path, frames, key_interval=10, quality=12, start=0, aspect=None, pixel_format="yuv420p", colorspace=6, **options
):
    """H.264 with no reordering, and headers before each key frame, as cameras send it. It has 30 frames a second."""
    av = pytest.importorskip("av")
    settings = {"profile": "baseline", "crf": str(quality), "preset": "veryfast"}
    settings["x264-params"] = f"keyint={key_interval}:scenecut=0:threads=1"
    with av.open(f"file:{path}", "w", container_options=options) as container:
        stream = container.add_stream("libx264", 30, settings)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixel_format
        encoder.colorspace = colorspace
        if aspect:
            encoder.sample_aspect_ratio = aspect
        for number, pixels in enumerate(frames, start):
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame = frame.reformat(format=pixel_format, dst_colorspace="itu709" if colorspace == 1 else "itu601")
            frame.pts, frame.time_base = number, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@cache
def _missing_packages():
    needed = "import gi; gi.require_version('GstRtspServer', '1.0')"
    if Path(SYSTEM_PYTHON).exists() and not subprocess.run([SYSTEM_PYTHON, "-E", "-c", needed]).returncode:
        return None
    return "needs GStreamer and its RTSP server, which `sudo make system-packages` installs on Debian and Ubuntu"


def require_gstreamer():
    if reason := _missing_packages():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class Server:
    def __init__(self, folder):
        require_gstreamer()
        self._folder, self._names = folder, (f"camera{number}" for number in itertools.count())
        command = [SYSTEM_PYTHON, "-I", Path(__file__).with_name("rtsp_server.py"), USER, PASSWORD]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.port, self.locked_port = map(int, self._process.stdout.readline().split())

    def clip(self, size=(96, 64), count=60, key_interval=10):
        path = self._folder / f"{size[0]}x{size[1]}-{count}-{key_interval}.h264"
        if not path.exists():
            write_clip(path, [numbered(n, size) for n in range(count)], key_interval, colorspace=_UNTAGGED)
        return path

    def absent(self):
        """The address of a camera that `change` can bring to life."""
        return f"rtsp://127.0.0.1:{self.port}/{next(self._names)}"

    def camera(self, clip=None, **settings):
        self.change(url := self.absent(), clip or self.clip(), **settings)
        return url

    def locked(self, url, password=PASSWORD):
        return url.replace(f"127.0.0.1:{self.port}", f"{USER}:{password}@127.0.0.1:{self.locked_port}")

    def change(self, url, clip=None, **settings):
        """The settings are fps, start (a frame's number), sound and silent."""
        import av

        if clip:
            settings["clip"] = str(packets := self._folder / f"{clip.stem}.packets")
            with av.open(str(clip)) as container:
                packets.write_bytes(pickle.dumps([bytes(packet) for packet in container.demux() if packet.size]))
        print(json.dumps({"name": url.rpartition("/")[2], **settings}), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline()

    def close(self):
        self._process.kill()
        self._process.communicate()


@contextmanager
def own_port(listening=False):
    """The address of a port that refuses connections, or that takes them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen(64)
        yield f"rtsp://127.0.0.1:{port.getsockname()[1]}/stream"


@contextmanager
def watching(detector, sources, **options):
    """A watch that ends by itself if its test hangs."""
    with detector.watch(sources, **options) as events:
        watchdog = threading.Timer(PATIENCE, events.close)
        watchdog.start()
        try:
            yield events
        finally:
            watchdog.cancel()
            watchdog.join()


def until(events, condition):
    """The events up to and with the first one that meets the condition."""
    seen = []
    for event in events:
        seen.append(event)
        if condition(event):
            return seen
    pytest.fail(f"the events ended first, after {seen[-3:]}")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
