"""What a decoder process and its parent say to each other.

The parent writes one line of JSON for each attempt to open the source. The child answers with messages.
A frame's pixels go through a file in memory, since a socket would pass them in many small turns. The parent writes an
empty line when it has copied them out.
The system's Python may run the child, so this imports only the standard library.
"""

import enum
import os
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

HEADER = struct.Struct("<BQ")  # the kind, and the length of what follows
# A frame's pixel format, bits, shape, length in bytes and time, and then the fields of its Geometry.
FRAME = struct.Struct("<4sB3IQdd3?")


class Kind(enum.IntEnum):
    READY = 0  # the libraries are loaded
    RECEIVING = 1  # data arrives, though the first key frame may be some way off
    FRAME = 2
    ENDED = 3
    FAILED = 4  # this attempt did, for the reason that follows
    UNUSABLE = 5  # something is not installed, so no attempt can work


class Sender:
    def __init__(self, connection: socket.socket, memory: int) -> None:
        self._connection, self._memory = connection, memory
        self.memory_free = threading.Semaphore()

    def say(self, kind: Kind, text: str = "") -> None:
        self._send(kind, text.encode(errors="replace"))

    def frame(
        self, pixels: Any, shape: Sequence[int], color: str, bits: int, time: float, geometry: Sequence[float]
    ) -> None:
        rows, columns, channels = (*shape, 1)[:3]
        self.memory_free.acquire()
        size = os.pwrite(self._memory, pixels, 0)
        self._send(Kind.FRAME, FRAME.pack(color.encode(), bits, rows, columns, channels, size, time, *geometry))

    def _send(self, kind: Kind, content: bytes) -> None:
        self._connection.sendall(HEADER.pack(kind, len(content)) + content)
