"""The main loop of a decoder process, and the messages that it sends to its parent over its standard input, a socket.

The parent writes one line of JSON for each attempt to open the source, and the child answers with messages. Pixels go
through a file in memory, since a socket would pass them in many small pieces, and the parent writes an empty line when
it has copied them out. The system's Python may run this, so it imports only the standard library.
"""

import enum
import importlib
import json
import os
import queue
import signal
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

HEADER = struct.Struct("<BQ")  # the kind, and the length of what follows
# A frame's pixel format, bits, shape, length in bytes and time, and then the fields of its Geometry.
FRAME = struct.Struct("<4sB3IQdd3?")
INSTALL_BINDINGS = "Run `sudo apt install python3-gi gir1.2-gstreamer-1.0`"
_FIXES = {"ffmpeg": "Run `pip install av`.", "gstreamer": f"{INSTALL_BINDINGS}, or choose the decoder 'ffmpeg'."}


class Message(enum.IntEnum):
    """The kinds of message that a decoder process sends."""

    READY = 0  # the libraries are loaded
    RECEIVING = 1  # data arrives, though the first key frame may be some way off
    FRAME = 2
    ENDED = 3
    FAILED = 4  # this attempt failed, for the reason that follows
    UNUSABLE = 5  # something is not installed, so no attempt can work


class MessageSender:
    """Sends messages and frames to the parent."""

    def __init__(self, connection: socket.socket, memory: int) -> None:
        self._connection, self._memory = connection, memory
        self.memory_free = threading.Semaphore()

    def send(self, kind: Message, content: str | bytes = "") -> None:
        """Send a message with its text, or with a frame's description."""
        content = content.encode(errors="replace") if isinstance(content, str) else content
        self._connection.sendall(HEADER.pack(kind, len(content)) + content)

    def send_frame(
        self, pixels: Any, shape: Sequence[int], color: str, bits: int, time: float, geometry: Sequence[float]
    ) -> None:
        """Send a frame, after waiting until the parent has copied the previous one."""
        rows, columns, channels = (*shape, 1)[:3]
        self.memory_free.acquire()
        size = os.pwrite(self._memory, pixels, 0)
        self.send(Message.FRAME, FRAME.pack(color.encode(), bits, rows, columns, channels, size, time, *geometry))


def main(module: str, memory: str) -> None:
    """Serve the parent's requests with the `decode` function of `module`. `memory` is the shared file's descriptor."""
    connection, library = socket.socket(fileno=0), module.rpartition(".")[2]
    sender = MessageSender(connection, int(memory))
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, sender, requests), daemon=True).start()
    try:
        decoder = importlib.import_module(module)
    except Exception as error:
        # gi raises a ValueError where GStreamer's own bindings are missing.
        absent = error.name in ("av", "gi") if isinstance(error, ModuleNotFoundError) else "Namespace" in str(error)
        cause = f"cannot start: {error}. {_FIXES[library]}"
        if not absent:
            cause = f"is installed but does not load: {type(error).__name__}: {error}. Repair it, or choose the other."
        sender.send(Message.UNUSABLE, f"The decoder '{library}' {cause}")
        return
    sender.send(Message.READY)
    while True:
        sender.send(*decoder.decode(sender, **requests.get()))


def _listen(connection: socket.socket, sender: MessageSender, requests: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """Read the parent's lines, and end this process when the parent goes away for any reason."""
    try:
        for line in connection.makefile("rb", buffering=0):
            if line.strip():
                requests.put(json.loads(line))
            else:
                sender.memory_free.release()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
