"""A decoder process. Its standard input is a socket, and its other output goes nowhere."""

import importlib
import json
import os
import queue
import signal
import socket
import threading
from typing import Any

from edgekit.video.decoders.wire import Kind, Sender

_FIXES = {
    "ffmpeg": "Run `pip install av`.",
    "gstreamer": "Run `sudo apt install python3-gi gir1.2-gstreamer-1.0`, or choose the decoder 'ffmpeg'.",
}


def main(library: str, memory: str) -> None:
    connection = socket.socket(fileno=0)
    sender = Sender(connection, int(memory))
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, sender, requests), daemon=True).start()
    try:
        decoder = importlib.import_module(f"edgekit.video.decoders.{library}")
    except Exception as error:
        # gi raises a ValueError where GStreamer's own bindings are missing.
        absent = error.name in ("av", "gi") if isinstance(error, ModuleNotFoundError) else "Namespace" in str(error)
        cause = f"cannot start: {error}. {_FIXES[library]}"
        if not absent:
            cause = f"is installed but does not load: {type(error).__name__}: {error}. Repair it, or choose the other."
        sender.say(Kind.UNUSABLE, f"The decoder '{library}' {cause}")
        return
    sender.say(Kind.READY)
    while True:
        sender.say(*decoder.decode(sender, **requests.get()))


def _listen(connection: socket.socket, sender: Sender, requests: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """Also ends this process when the parent goes away, however that happens."""
    try:
        for line in connection.makefile("rb", buffering=0):
            if line.strip():
                requests.put(json.loads(line))
            else:
                sender.memory_free.release()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
