"""Saving pictures and videos into a folder, never over a file that exists."""

import errno
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import cv2
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.video.recording import Recording

_KEPT_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
_OF_ONE_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)


class UnsavedError(InputError):
    """This one result cannot be saved, and others can."""


class Saver:
    """Each source's result takes its name, or NAME-2, NAME-3... where that is taken."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tries: Counter[Path] = Counter()
        self._recordings: dict[str, Recording] = {}
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()

    def save_image(self, name: Path, pixels: NDArray[Any]) -> None:
        suffix = name.suffix if name.suffix.lower() in _KEPT_SUFFIXES else ".png"
        encoded, content = cv2.imencode(suffix, pixels)
        if not encoded:
            raise UnsavedError(f"OpenCV cannot encode the result for {name}. Leave out --save.")
        with self._writing():
            path = self._claim(name.with_suffix(suffix))
            try:
                path.write_bytes(content.tobytes())
            except BaseException:
                path.unlink()
                raise

    def save_frame(self, source: str, name: Path, pixels: NDArray[Any], time: float) -> None:
        """Add to this source's video. Another size, or a long outage, starts a new file."""
        import av

        try:
            with self._writing():
                if source in self._recordings and not self._recordings[source].continues_with(pixels, time):
                    self._recordings.pop(source).close()
                if source not in self._recordings:
                    self._recordings[source] = Recording(self._claim(name.with_suffix(".mp4")), pixels)
                self._recordings[source].add(pixels, time)
        except av.FFmpegError as error:
            self._recordings.pop(source, None)
            raise UnsavedError(f"FFmpeg cannot encode {name}: {error.strerror}. Leave out --save.") from None

    def close(self) -> None:
        """Finish the videos. The Saver can be used again."""
        with self._writing(), ExitStack() as stack:
            while self._recordings:
                stack.callback(self._recordings.popitem()[1].close)

    def _claim(self, name: Path) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        while True:
            self._tries[name] += 1
            path = self._folder / (
                name if self._tries[name] == 1 else name.with_stem(f"{name.stem}-{self._tries[name]}")
            )
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _OF_ONE_NAME:
                raise UnsavedError(f"Cannot write {error.filename}: {error.strerror}. Choose another name.") from None
            raise InputError(f"Cannot write to {self._folder}: {error.strerror}. Choose another folder.") from None
