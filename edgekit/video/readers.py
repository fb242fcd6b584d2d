"""Where each kind of source gets its frames from."""

import logging
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from edgekit.bundle import Scaling
from edgekit.device import is_jetson
from edgekit.errors import InputError
from edgekit.media.cameras import Camera, hide_passwords
from edgekit.video.decoders.process import DecoderError, DecoderProcess, SourceError, has_gstreamer
from edgekit.video.decoders.requests import for_ffmpeg, for_gstreamer
from edgekit.video.pictures import Decoded, Picture
from edgekit.video.video_file import Video

log = logging.getLogger("edgekit")

_FILE_TIMEOUT = 60  # a slow disk is no outage
_BINDINGS = "Run `sudo apt install python3-gi gir1.2-gstreamer-1.0`."
_HINTS = {
    "rtsp": "Check its address, its password and the network.",
    "usb": "Check that it is plugged in, that nothing else uses it, and that it has this size, rate and format.",
    "csi": "Check its cable and its size and rate, or run `sudo systemctl restart nvargus-daemon`.",
}


class CameraReader:
    live = True
    total = None

    def __init__(self, camera: Camera, library: str, timeout: float, scaling: Scaling | None) -> None:
        if camera.kind == "csi" and is_jetson() and library != "gstreamer" and not has_gstreamer():
            raise InputError(f"{camera} needs GStreamer's Python bindings. {_BINDINGS}")
        if camera.kind == "csi" and not (is_jetson() and library == "gstreamer"):
            raise InputError(f"{camera} needs a Jetson and the decoder 'gstreamer'. Elsewhere, use usb://N.")
        self._camera, self._timeout, self._scaling = camera, timeout, scaling
        request = for_ffmpeg(camera) if library == "ffmpeg" else for_gstreamer(camera)
        self.process = DecoderProcess(library, request, timeout)

    def interrupt(self) -> None:
        self.process.interrupt()

    def pictures(self) -> Generator[Picture, None, None]:
        """One connection's frames. It always ends in a SourceError."""
        try:
            with closing(self.process.pictures()) as pictures:
                for decoded in pictures:
                    if time.monotonic() - decoded.stored.time > self._timeout:
                        break
                    yield decoded.shown("Its frame", self._scaling)
                else:
                    raise SourceError("It ended the stream")
        except InputError as error:
            raise SourceError(str(error)) from None
        except DecoderError as error:
            raise SourceError(f"{error}. A new one is started.") from None
        except SourceError as error:
            reason = hide_passwords(str(error).rstrip("."))
            raise SourceError(f"{reason}. {_HINTS[self._camera.kind]}") from None
        raise SourceError(f"Decoding fell {self._timeout:g} s behind it. Use a smaller stream, or fewer cameras.")


class FileReader:
    live = False

    def __init__(self, path: Path, library: str, scaling: Scaling | None) -> None:
        self._path, self._scaling = path, scaling
        self._interrupted = False
        self.total: int | None = None
        self.process = None
        if library == "gstreamer":
            self.process = DecoderProcess(library, for_gstreamer(path.absolute()), _FILE_TIMEOUT)

    def interrupt(self) -> None:
        self._interrupted = True
        if self.process:
            self.process.interrupt()

    def pictures(self) -> Generator[Picture, None, None]:
        """Every frame. A file that is unreadable or damaged ends in a SourceError."""
        try:
            if self.process:
                with self._open() as video:
                    first, full_range = next(video.decoded()), video.full_range
                if first.bits == 8:  # GStreamer reads few 16-bit formats
                    yield from self._from_gstreamer(self.process, first, full_range)
                    return
            with self._open() as video:
                yield from video.pictures()
        except InputError as error:
            raise SourceError(str(error)) from None

    def _open(self) -> Video:
        video = Video(self._path, self._scaling, lambda: self._interrupted)
        self.total = video.frame_count or None
        return video

    def _from_gstreamer(
        self, process: DecoderProcess, first: Decoded, full_range: bool
    ) -> Generator[Picture, None, None]:
        """The geometry is FFmpeg's, for GStreamer leaves out mirrors and some containers' headers."""
        count = 0
        try:
            with closing(process.pictures(full_range=full_range)) as pictures:
                for stored, geometry, _ in pictures:
                    aspect = (first.geometry if stored.size == first.stored.size else geometry).pixel_aspect
                    count += 1
                    yield Decoded(stored, first.geometry._replace(pixel_aspect=aspect)).shown(self._path, None)
            with self._open() as video:
                if count and video.confirms(count):
                    return
            failure = None
        except SourceError as error:
            failure = str(error).rstrip(".")
        # Only decoding tells damage from padding, or from frames that nobody can show, as a cut stream's first.
        with self._open() as video:
            expected = video.count_frames()
        if failure or count < expected:
            reason = failure or f"It leaves frames out, and FFmpeg finds {expected} frames"
            raise SourceError(
                f"GStreamer cannot read {self._path} past frame {count}: {reason}. Try the decoder 'ffmpeg'."
            )


def choose_library(decoder: str) -> str:
    if decoder not in ("auto", "ffmpeg", "gstreamer"):
        raise InputError(f"The decoder {decoder!r} is not known. Use auto, ffmpeg or gstreamer.")
    if decoder != "auto":
        return decoder
    if not is_jetson():
        return "ffmpeg"
    if has_gstreamer():
        return "gstreamer"
    log.warning("GStreamer's Python bindings are missing, so FFmpeg decodes on the CPU. %s", _BINDINGS)
    return "ffmpeg"


def reader_for(
    source: Camera | Path, library: str, timeout: float, scaling: Scaling | None
) -> CameraReader | FileReader:
    if isinstance(source, Path):
        return FileReader(source, library, scaling)
    return CameraReader(source, library, timeout, scaling)
