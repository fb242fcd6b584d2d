"""Keeping a video's frames on disk, where nothing is left of them however the process ends."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.runtime.selftest import Images


class Spool:
    """A temporary file with no name, which the system frees when the process ends."""

    def __init__(self) -> None:
        with _storing():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0

    def add(self, frame: NDArray[Any]) -> Callable[[], Images]:
        """Store a frame, and return the function that reads it back as a sample."""
        read = partial(self._read, self._size, frame.shape, frame.dtype)
        with _storing():
            self._file.seek(self._size)
            unwritten = np.ascontiguousarray(frame).data.cast("B")
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._size += frame.nbytes
        return read

    def _read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Images:
        self._file.seek(offset)
        return [np.fromfile(self._file, dtype, int(np.prod(shape))).reshape(shape)]


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep the video's frames in the temporary folder: {error.strerror}."
            " Set TMPDIR to a folder with room."
        ) from None
