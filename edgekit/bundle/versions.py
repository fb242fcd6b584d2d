"""Using one whole version of a bundle, though its folder may be replaced at any moment."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeVar

from edgekit.bundle.reader import MANIFEST_FILE, Bundle
from edgekit.errors import BundleError, EngineError

Result = TypeVar("Result")
StrPath = str | os.PathLike[str]

_PAUSE_SECONDS = 0.05  # in which a swap by two renames, or a copy over the old files, shows itself
_ATTEMPTS = 100
_BUNDLE_SUFFIXES = {".html", ".json", ".npz", ".onnx", ".so"}  # a log that grows in the folder is no new version


def with_one_version(
    source: StrPath | Bundle, use: Callable[[Bundle], Result], open_path: Callable[[StrPath], Bundle] = Bundle.open
) -> Result:
    """Call `use` on the version that is in the folder now. If it fails and the folder has changed, start again."""
    path = source.path if isinstance(source, Bundle) else Path(source)
    for _ in range(_ATTEMPTS):
        before = _file_states(path)
        try:
            with _held(source if isinstance(source, Bundle) else open_path(source)) as bundle:
                return use(bundle)
        except (BundleError, EngineError):  # engines are found and built by path
            time.sleep(_PAUSE_SECONDS)
            if _file_states(path) == before:
                raise
    raise BundleError(f"{path} kept changing while it was read. Try again once it is written.")


@contextmanager
def _held(bundle: Bundle) -> Iterator[Bundle]:
    """The bundle with its files open, which keeps them readable after their folder is replaced and deleted."""
    files: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        stack.callback(files.clear)
        with suppress(OSError, ValueError, BundleError):  # `Bundle.read` says what is wrong with a file
            folder = os.open(bundle.path, os.O_RDONLY)
            stack.callback(os.close, folder)
            opener = functools.partial(os.open, dir_fd=folder)
            with open(MANIFEST_FILE, "rb", opener=opener) as file:
                current = Bundle.parse(bundle.path, file.read())
            if current.manifest.files != bundle.manifest.files:
                bundle = current
            for name in filter(bundle.has, bundle.manifest.files):
                files[name] = stack.enter_context(open(name, "rb", buffering=0, opener=opener))
        yield replace(bundle, open_files=files)


def _file_states(folder: Path) -> set[tuple[str, int, int, int]] | None:
    try:
        states = {path.name: path.stat() for path in folder.iterdir() if path.suffix in _BUNDLE_SUFFIXES}
    except (OSError, ValueError):
        return None
    return {(name, state.st_ino, state.st_size, state.st_ctime_ns) for name, state in states.items()}
