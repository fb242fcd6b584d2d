"""The application's end of a decoder process."""

import json
import mmap
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Generator
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

import edgekit
from edgekit.errors import EdgekitError
from edgekit.media.cameras import holds_address
from edgekit.video.decoders.requests import Request
from edgekit.video.decoders.wire import FRAME, HEADER, Kind
from edgekit.video.geometry import Geometry
from edgekit.video.pictures import Decoded, Picture

SYSTEM_PYTHON = "/usr/bin/python3"  # has the distribution's GStreamer bindings, which a virtual environment may lack
MOST_ATTEMPTS = 100  # by one process, so that what failed opens leak is given back
MOST_GROWTH = 256 << 20  # bytes that a process may gain once it has settled
FRAMES_BETWEEN_WEIGHINGS = 300
KEY_FRAME_SECONDS = 20  # a camera may send them this rarely, and nothing can be decoded before one
_START_SECONDS = 120  # GStreamer's first start scans every plugin
_STOP_SECONDS = 2
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MAIN = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)];"  # not the working folder
    " from edgekit.video.decoders.worker import main; main(*sys.argv[2:])"
)


class SourceError(Exception):
    """This attempt is over, and a later one may work."""


class DecoderError(SourceError):
    """The fault is not the source's."""


class DecoderProcess:
    """One thread reads; any thread may call `interrupt`. The request goes by a socket, so `ps` shows no password."""

    def __init__(self, library: str, request: Request, timeout: float) -> None:
        self._library, self._request, self._timeout = library, request, timeout
        self._lock = threading.RLock()  # a signal handler may interrupt an `interrupt`
        self._interrupted = False
        self._child: subprocess.Popen[bytes] | None = None
        self._attempts = 0

    def pictures(self, **settings: Any) -> Generator[Decoded, None, None]:
        """One attempt: the frames until the source ends, or a SourceError."""
        count, reusable = 0, False
        try:
            if self._child is None:
                self._start()
            self._attempts += 1
            self._wait_at_most(self._timeout, f"It gave no answer for {self._timeout:g} s")
            self._connection.sendall(json.dumps(self._request | settings).encode() + b"\n", _NO_SIGPIPE)
            while True:
                kind, content = self._receive()
                if kind == Kind.RECEIVING and not count:
                    seconds = self._timeout + KEY_FRAME_SECONDS
                    self._wait_at_most(seconds, f"It sent no frame that can be decoded in {seconds:g} s")
                elif kind == Kind.FRAME:
                    if not count:
                        self._wait_at_most(self._timeout, f"It sent no frame for {self._timeout:g} s")
                    count += 1
                    yield content
                    if count % FRAMES_BETWEEN_WEIGHINGS == 0:
                        self._check_growth(settled=count > FRAMES_BETWEEN_WEIGHINGS)
                elif kind in (Kind.ENDED, Kind.FAILED):
                    reusable = not count and self._attempts < MOST_ATTEMPTS
                    if kind == Kind.FAILED:
                        raise SourceError(content)
                    return
        except TimeoutError:
            raise SourceError(self._silence) from None
        except (EOFError, ConnectionError):
            raise DecoderError(f"Its decoder stopped, with status {self.close()}") from None
        except OSError as error:
            raise DecoderError(f"Its decoder cannot run: {error.strerror}") from None
        finally:
            if not reusable:
                self.close()

    def interrupt(self) -> None:
        """End the reading at once and for good."""
        with self._lock, suppress(OSError):
            self._interrupted = True
            if self._child:
                self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> int | None:
        with self._lock:
            child, self._child = self._child, None
        if child is None:
            return None
        child.terminate()
        self._files.close()
        try:
            return child.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            return child.wait()

    def _start(self) -> None:
        python = python_for(self._library)
        with self._lock, ExitStack() as ours:
            if self._interrupted:
                raise EOFError
            self._memory = ours.enter_context(_memory_file()).fileno()
            self._connection, theirs = socket.socketpair()
            ours.enter_context(self._connection)
            with theirs:
                theirs.setblocking(True)  # whatever default timeout the application has set
                self._child = subprocess.Popen(
                    [*python, "-c", _MAIN, Path(edgekit.__file__).parent.parent, self._library, str(self._memory)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # the libraries' logs quote URLs
                    pass_fds=[self._memory],
                    env=_environment(),
                    start_new_session=True,  # Ctrl-C is for the application
                )
            self._files = ours.pop_all()
        self._attempts = 0
        self._wait_at_most(_START_SECONDS, "Its decoder did not start")
        self._receive()

    def _wait_at_most(self, seconds: float, silence: str) -> None:
        self._silence = silence
        self._connection.settimeout(seconds)

    def _receive(self) -> tuple[int, Any]:
        kind, length = HEADER.unpack(self._read(HEADER.size))
        content = self._read(length)
        if kind == Kind.UNUSABLE:
            raise EdgekitError(content.decode())
        return kind, self._copy_frame(content) if kind == Kind.FRAME else content.decode()

    def _copy_frame(self, description: bytes) -> Decoded:
        color, bits, rows, columns, channels, size, time, *geometry = FRAME.unpack(description)
        content = np.empty(size, np.uint8)
        os.preadv(self._memory, [content.data], 0)
        self._connection.sendall(b"\n", _NO_SIGPIPE)
        values = content.view(np.uint16) if bits > 8 else content
        pixels = values.reshape(rows, -1, channels)[:, :columns]  # rows may be padded
        picture = Picture(pixels[..., 0] if channels == 1 else pixels, color.rstrip(b"\0").decode(), time)
        return Decoded(picture, Geometry(*geometry), bits)

    def _read(self, size: int) -> bytes:
        content = b""
        while len(content) < size:
            if not (piece := self._connection.recv(size - len(content))):
                raise EOFError
            content += piece
        return content

    def _check_growth(self, settled: bool) -> None:
        if not (self._child and (statm := Path(f"/proc/{self._child.pid}/statm")).exists()):
            return
        resident = int(statm.read_text().split()[1]) * mmap.PAGESIZE
        if not settled:
            self._settled_size = resident
        elif resident - self._settled_size > MOST_GROWTH:
            raise DecoderError(f"Its decoder grew by more than {MOST_GROWTH >> 20} MB")


def python_for(library: str) -> list[str]:
    """The command of the Python that decodes with this library."""
    foreign = library == "gstreamer" and not find_spec("gi") and Path(SYSTEM_PYTHON).exists()
    return [SYSTEM_PYTHON, "-E"] if foreign else [sys.executable]


@cache
def has_gstreamer() -> bool:
    """Whether its bindings load."""
    check = "import sys; del sys.path[0]; import gi; gi.require_version('Gst', '1.0')"
    command = [*python_for("gstreamer"), "-c", check]
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=_environment()).returncode


def _environment() -> dict[str, str]:
    """Without cameras' addresses, which `ps e` would show, and DISPLAY, by which `ssh -X` breaks NVIDIA's elements."""
    # A search path such as /lib:/opt:/home/me@work looks like an address with a password.
    kept = {name: value for name, value in os.environ.items() if value.startswith("/") or not holds_address(value)}
    kept.pop("DISPLAY", None)
    return kept | {"OPENBLAS_NUM_THREADS": "1"}


def _memory_file() -> IO[bytes]:
    return os.fdopen(os.memfd_create("edgekit frame"), "rb") if sys.platform == "linux" else TemporaryFile()
