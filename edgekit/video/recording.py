"""Writing an H.264 video that plays up to its last seconds even if the process is killed or the disk fills."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
from numpy.typing import NDArray

_TICKS = 90_000  # a second
_FIRST_GAP = _TICKS // 30
_LONGEST_GAP_SECONDS = 600
_FRAGMENT_SECONDS = 1
_BT601 = 6
_HEAD_BYTES = 256  # closing rewrites a part of these
# Fragments while it is written, and an ordinary MP4 once it is closed.
_CONTAINER = {"movflags": "hybrid_fragmented", "frag_duration": f"{_FRAGMENT_SECONDS}000000", "flush_packets": "1"}


class Recording:
    """Frames keep their own times, so a video with dropped frames still plays at the true speed."""

    def __init__(self, path: Path, first: NDArray[Any]) -> None:
        import av

        self._path, self._shape = path, first.shape
        self._whole, self._failed = 0, False  # the bytes up to the end of the last whole fragment
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=_CONTAINER)
        self._stream = self._container.add_stream("h264", 30, {"preset": "superfast", "tune": "zerolatency"})
        self._stream.height, self._stream.width = (side + side % 2 for side in first.shape[:2])
        self._stream.time_base = self._stream.codec_context.time_base = Fraction(1, _TICKS)
        self._stream.codec_context.colorspace = _BT601
        self._time: float | None = None
        self._tick, self._gap = 0, _FIRST_GAP

    def continues_with(self, pixels: NDArray[Any], time: float) -> bool:
        return pixels.shape == self._shape and (self._time is None or time - self._time < _LONGEST_GAP_SECONDS)

    def add(self, pixels: NDArray[Any], time: float) -> None:
        import av

        if self._time is not None:
            gap = round(time * _TICKS) - round(self._time * _TICKS)
            self._gap = gap if gap > 0 else self._gap  # a clock may jump back
            self._tick += self._gap
        self._time = time
        even = cv2.copyMakeBorder(pixels, 0, pixels.shape[0] % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE)
        planes: Any = cv2.cvtColor(even, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.pts, frame.time_base = self._tick, Fraction(1, _TICKS)
        self._write(frame)

    def close(self) -> None:
        if not self._failed:
            self._write(None)
            with self._kept_playable(self._head()):
                self._container.close()

    def _head(self) -> bytes:
        with self._path.open("rb") as file:
            return file.read(_HEAD_BYTES)

    def _write(self, frame: Any) -> None:
        with self._kept_playable():
            for packet in self._stream.encode(frame):
                packet.duration = self._gap  # which counts only for the last
                self._container.mux(packet)
        if self._tick >= _FRAGMENT_SECONDS * _TICKS:  # until then, there is only a header
            self._whole = self._path.stat().st_size

    @contextmanager
    def _kept_playable(self, head: bytes = b"") -> Iterator[None]:
        """After a failure the file ends with its last whole fragment. One that has none is removed."""
        try:
            yield
        except Exception:
            self._failed = True
            head = head or self._head()
            with suppress(Exception):
                self._container.close()
            if self._whole:
                os.truncate(self._path, self._whole)
                with self._path.open("r+b") as file:
                    file.write(head)
            else:
                self._path.unlink()
            raise
