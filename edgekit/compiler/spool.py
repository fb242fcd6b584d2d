"""Keeping frames and finished graphs on disk, where nothing is left of them however the process ends."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError


class Spool:
    """A temporary file with no name, which the system frees when the process ends."""

    def __init__(self) -> None:
        with storing():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0

    def add(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """Store an array, and return the function that reads it back."""
        read = partial(self._read, self._size, array.shape, array.dtype)
        with storing():
            self._file.seek(self._size)
            unwritten = array.ravel().view(np.uint8).data
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._size += array.nbytes
        return read

    def _read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        self._file.seek(offset)
        return np.fromfile(self._file, dtype, int(np.prod(shape))).reshape(shape)


class SpooledFiles(MutableMapping[str, bytes]):
    """The contents of files by their names. Each is in memory only while it is in use."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._readers: dict[str, Callable[[], NDArray[Any]]] = {}

    def __setitem__(self, name: str, content: bytes) -> None:
        self._readers[name] = self._spool.add(np.frombuffer(content, np.uint8))

    def __getitem__(self, name: str) -> bytes:
        return self._readers[name]().tobytes()

    def __delitem__(self, name: str) -> None:
        del self._readers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@contextmanager
def storing() -> Iterator[None]:
    """Turn a failure to write to the temporary folder into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the temporary folder: {error.strerror}. Set TMPDIR to a folder with room."
        ) from None
