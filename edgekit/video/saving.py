"""Saving images and H.264 videos into a folder, never over a file that exists."""

import errno
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import cv2
from numpy.typing import NDArray

from edgekit.errors import InputError, option

_KEPT_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
_BAD_NAME_ERRORS = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_TICKS = 90_000  # in a second
_FIRST_GAP = _TICKS // 30
_MAX_GAP_SECONDS = 600
_FRAGMENT_SECONDS = 1
_BT601 = 6
_HEAD_BYTES = 256  # the start of the file, which closing it rewrites
# The file is a fragmented MP4 while it is written, and an ordinary MP4 once it is closed.
_CONTAINER = {"movflags": "hybrid_fragmented", "frag_duration": f"{_FRAGMENT_SECONDS}000000", "flush_packets": "1"}


class SaveError(InputError):
    """One result cannot be saved, but others still can."""


class ResultSaver:
    """Saves each source's result under its name, or as NAME-2, NAME-3... if that name is taken."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tries: Counter[Path] = Counter()
        self._recordings: dict[str, Recorder] = {}
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()

    def save_image(self, name: Path, pixels: NDArray[Any]) -> None:
        """Save a BGR image in the format that its name gives, or as PNG if that format is an unusual one."""
        suffix = name.suffix if name.suffix.lower() in _KEPT_SUFFIXES else ".png"
        encoded, content = cv2.imencode(suffix, pixels)
        if not encoded:
            raise SaveError(f"OpenCV cannot encode the result for {name}. Leave out {option('save')}.")
        with self._writing():
            path = self._create_unique(name.with_suffix(suffix))
            try:
                path.write_bytes(content.tobytes())
            except BaseException:
                path.unlink()
                raise

    def save_frame(self, source: str, name: Path, pixels: NDArray[Any], time: float) -> None:
        """Add a BGR frame to this source's video. Another size, or a long outage, starts a new file."""
        import av

        try:
            with self._writing():
                if source in self._recordings and not self._recordings[source].continues_with(pixels, time):
                    self._recordings.pop(source).close()
                if source not in self._recordings:
                    self._recordings[source] = Recorder(self._create_unique(name.with_suffix(".mp4")), pixels)
                self._recordings[source].add(pixels, time)
        except av.FFmpegError as error:
            self._recordings.pop(source, None)
            raise SaveError(f"FFmpeg cannot encode {name}: {error.strerror}. Leave out {option('save')}.") from None

    def close(self) -> None:
        """Finish the videos. The saver can be used again."""
        with self._writing(), ExitStack() as stack:
            while self._recordings:
                stack.callback(self._recordings.popitem()[1].close)

    def _create_unique(self, name: Path) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        while True:
            self._tries[name] += 1
            number = self._tries[name]
            path = self._folder / (name if number == 1 else name.with_stem(f"{name.stem}-{number}"))
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _BAD_NAME_ERRORS:
                raise SaveError(f"Cannot write {error.filename}: {error.strerror}. Choose another name.") from None
            raise InputError(f"Cannot write to {self._folder}: {error.strerror}. Choose another folder.") from None


class Recorder:
    """Writes a video that plays up to its last seconds even if the process is killed or the disk fills.

    Frames keep their own times, so a video with dropped frames still plays at the true speed.
    """

    def __init__(self, path: Path, first: NDArray[Any]) -> None:
        import av

        self._path, self._shape = path, first.shape
        self._playable_bytes, self._failed = 0, False  # the bytes up to the end of the last whole fragment
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=_CONTAINER)
        self._stream = self._container.add_stream("h264", 30, {"preset": "superfast", "tune": "zerolatency"})
        encoder = self._stream.codec_context
        encoder.height, encoder.width = (side + side % 2 for side in first.shape[:2])
        self._stream.time_base = encoder.time_base = Fraction(1, _TICKS)
        encoder.colorspace = _BT601
        self._time: float | None = None
        self._tick, self._gap = 0, _FIRST_GAP

    def continues_with(self, pixels: NDArray[Any], time: float) -> bool:
        """Return whether a frame belongs in this video: it has the same size, and follows no long gap."""
        return pixels.shape == self._shape and (self._time is None or time - self._time < _MAX_GAP_SECONDS)

    def add(self, pixels: NDArray[Any], time: float) -> None:
        """Encode and write a BGR frame with its time in seconds."""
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
        """Flush the encoder and finish the file."""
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
                packet.duration = self._gap  # it matters only for the last frame
                self._container.mux(packet)
        if self._tick >= _FRAGMENT_SECONDS * _TICKS:  # until then, there is only a header
            self._playable_bytes = self._path.stat().st_size

    @contextmanager
    def _kept_playable(self, head: bytes = b"") -> Iterator[None]:
        """Cut the file back to its last whole fragment if writing fails, or remove it if it has none."""
        try:
            yield
        except Exception:
            self._failed = True
            head = head or self._head()
            with suppress(Exception):
                self._container.close()
            if self._playable_bytes:
                os.truncate(self._path, self._playable_bytes)
                with self._path.open("r+b") as file:
                    file.write(head)
            else:
                self._path.unlink()
            raise
