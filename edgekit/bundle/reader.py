"""Opening a bundle. Every file is checked against its hash as it is read."""

import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from edgekit.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest, read_manifest
from edgekit.errors import BundleError, EngineError

MANIFEST_FILE = "manifest.json"
ENGINES_FOLDER = "engines"
CHECKSUM = "checksum"

Result = TypeVar("Result")
StrPath = str | os.PathLike[str]

_PAUSE_SECONDS = 0.05  # in which a swap by two renames, or a copy over the old files, shows itself
_ATTEMPTS = 100
_BUNDLE_SUFFIXES = {".html", ".json", ".npz", ".onnx", ".so"}  # a log that grows in the folder is no new version


def sha256(content: bytes) -> str:
    """Return the hash in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def checksum(fields: dict[str, Any]) -> str:
    """Hash a manifest's values, so that line endings and indentation do not count."""
    return sha256(json.dumps(fields, sort_keys=True).encode())


@dataclass(frozen=True)
class _Header:
    """The part of a manifest that no format version changes."""

    format: str
    format_version: int


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder and its manifest. The other files are read when they are needed."""

    path: Path
    manifest: Manifest
    manifest_text: bytes = field(compare=False, repr=False)  # as it was read
    cache_key: str = field(compare=False, repr=False)  # the hash of its fields as written, which no migration changes
    open_files: dict[str, BinaryIO] = field(default_factory=dict, compare=False, repr=False)  # see `_with_open_files`

    @classmethod
    def open(cls, path: StrPath) -> "Bundle":
        """Read the manifest in this folder.

        Raises:
            BundleError: The folder is missing, is no bundle, is damaged, or has a newer format.
        """
        return cls.parse(Path(path), _manifest_text(Path(path)))

    @classmethod
    def parse(cls, path: Path, text: bytes) -> "Bundle":
        """Make a bundle from the text of its manifest."""
        try:
            fields = msgspec.json.decode(text)
            header = msgspec.convert(fields, _Header)
            if header.format != FORMAT:
                raise msgspec.ValidationError(f"its format is {header.format!r}")
            if header.format_version > FORMAT_VERSION:
                raise BundleError(
                    f"{path} has bundle format {header.format_version}, and this edgekit reads up to"
                    f" {FORMAT_VERSION}. Upgrade edgekit, or convert the model again with this version."
                )
            manifest = read_manifest(fields)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise damaged(path, f"{MANIFEST_FILE} cannot be read: {error}") from None
        stated = fields.pop(CHECKSUM, None)
        bundle = cls(path.absolute(), manifest, text, sha256(msgspec.json.encode(fields)))
        if stated != checksum(fields):
            raise ManifestChangedError(bundle)
        return bundle

    def has(self, name: str) -> bool:
        """Say whether the manifest lists this file, directly in the folder."""
        return name in self.manifest.files and Path(name).name == name

    def read(self, name: str) -> bytes:
        """Return a file's content, or raise BundleError if it does not match its hash."""
        if not self.has(name):
            raise damaged(self.path, f"{name!r} is not one of its files")
        try:
            if file := self.open_files.get(name):
                file.seek(0)
            content = file.read() if file else (self.path / name).read_bytes()
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
        else:
            if sha256(content) == self.manifest.files[name]:
                return content
            cause = "is cut off or was changed"
        self.check_not_replaced()
        raise damaged(self.path, f"{name} {cause}")

    def check_files(self) -> None:
        """Raise BundleError unless every file matches its hash."""
        for name in self.manifest.files:
            self.read(name)

    def check_not_replaced(self) -> None:
        """Raise unless its path still leads to the same files."""
        if _replacement(self, _manifest_text(self.path)):
            raise BundleError(f"The bundle {self.path} was replaced by another while it was in use. Open it again.")


def _manifest_text(path: Path) -> bytes:
    try:
        if not path.exists():
            raise BundleError(f"{path} does not exist. Check the path, or make the bundle with `edgekit convert`.")
        return (path / MANIFEST_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise BundleError(
            f"{path} is not a bundle, which is a folder with a {MANIFEST_FILE}. Make one with `edgekit convert`."
        ) from None
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _replacement(bundle: Bundle, text: bytes) -> Bundle | None:
    """Return the bundle that a manifest's text describes, if it lists other files than `bundle`."""
    current = bundle if text == bundle.manifest_text else Bundle.parse(bundle.path, text)
    return current if current.manifest.files != bundle.manifest.files else None


class ManifestChangedError(BundleError):
    """The manifest is well formed, but it is not the one that was verified."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(
            f"{damaged(bundle.path, f'{MANIFEST_FILE} was changed')} The options of `convert` set its values."
        )
        self.bundle = bundle


def damaged(path: Path, cause: str) -> BundleError:
    """Make the error for a bundle that is damaged in this way."""
    return BundleError(f"The bundle {path} is damaged: {cause}. Copy it again, or convert the model again.")


def with_one_version(
    source: StrPath | Bundle, use: Callable[[Bundle], Result], open_path: Callable[[StrPath], Bundle] = Bundle.open
) -> Result:
    """Call `use` on the version that is in the folder now. If it fails and the folder has changed, start again."""
    path = source.path if isinstance(source, Bundle) else Path(source)
    for _ in range(_ATTEMPTS):
        before = _file_states(path)
        try:
            with _with_open_files(source if isinstance(source, Bundle) else open_path(source)) as bundle:
                return use(bundle)
        except (BundleError, EngineError):  # engines are found and built by path
            time.sleep(_PAUSE_SECONDS)
            if _file_states(path) == before:
                raise
    raise BundleError(f"{path} kept changing while it was read. Try again once it is written.")


@contextmanager
def _with_open_files(bundle: Bundle) -> Iterator[Bundle]:
    """Open all of the files, which keeps them readable after their folder is replaced and deleted."""
    files: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        stack.callback(files.clear)
        with suppress(OSError, ValueError, BundleError):  # `Bundle.read` says what is wrong with a file
            folder = os.open(bundle.path, os.O_RDONLY)
            stack.callback(os.close, folder)
            opener = functools.partial(os.open, dir_fd=folder)
            with open(MANIFEST_FILE, "rb", opener=opener) as file:
                bundle = _replacement(bundle, file.read()) or bundle
            for name in filter(bundle.has, bundle.manifest.files):
                files[name] = stack.enter_context(open(name, "rb", buffering=0, opener=opener))
        yield replace(bundle, open_files=files)


def _file_states(folder: Path) -> set[tuple[str, int, int, int]] | None:
    try:
        states = {path.name: path.stat() for path in folder.iterdir() if path.suffix in _BUNDLE_SUFFIXES}
    except (OSError, ValueError):
        return None
    return {(name, state.st_ino, state.st_size, state.st_ctime_ns) for name, state in states.items()}
