"""Resolving what a user names as sources: files, folders, cameras and lists of cameras."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from edgekit.bundle import Scaling
from edgekit.errors import InputError
from edgekit.media.cameras import Camera, as_file_name, parse_camera, without_password
from edgekit.media.files import list_files, read_text
from edgekit.media.images import IMAGE_SUFFIXES, load_ahead, read_image
from edgekit.video.video_file import TEXT_SUFFIXES, Video, is_video

log = logging.getLogger("edgekit")

_NAMES_SHOWN = 3
_LIST_SUFFIXES = (".streams", ".txt")
_VARIABLE = re.compile(r"env:(\w+)")
_LINE = re.compile(r"""(?:([^=:/?@]+?)\s*=\s*)?(["']?)(.*)\2""")  # NAME = ADDRESS, in quotes or not

Location = str | int | os.PathLike[str] | Camera
Sources = Location | Iterable[Location] | Mapping[str, Location]


class Source(NamedTuple):
    """An image, a video file or a camera."""

    location: Path | Camera
    short_name: Path  # relative to the folder that the user named
    name: str | None = None  # from a list of cameras

    @property
    def live(self) -> bool:
        """Whether it is a camera."""
        return isinstance(self.location, Camera)

    @property
    def is_stream(self) -> bool:
        """Whether it is a camera or a video, and not a single image."""
        return isinstance(self.location, Camera) or is_video(self.location)


def find_sources(arguments: Sequence[str]) -> list[Source]:
    """Return the files and cameras that the arguments name, with each folder's images and videos."""
    return [source for argument in arguments for source in _sources_in(argument)]


def name_sources(sources: Sources) -> dict[str, Path | Camera]:
    """Return video files and cameras by name. One with no name is called by its address, without any password."""
    if isinstance(sources, Mapping):
        named = {name: _single_location(source) for name, source in sources.items()}
    else:
        several = sources if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
        named = by_name([one for source in several for one in _expand(source)])
    if not named:
        raise InputError("There is no source to watch. Pass at least one camera or video file.")
    return named


def by_name(sources: Sequence[Source]) -> dict[str, Path | Camera]:
    """Return the sources' locations by name, in order. A name that is taken gets a number."""
    named, uses = {}, Counter[str]()
    for source in sources:
        name = first = source.name or str(source.location)
        while name in named:
            uses[first] += 1
            name = f"{first} ({uses[first] + 1})"
        named[name] = source.location
    return named


def read_frames(
    sources: Sequence[Source], unreadable: Callable[[InputError], None], scaling: Scaling | None = None
) -> Generator[tuple[Source, NDArray[Any]], None, None]:
    """Yield each frame of each file with its source. A file that fails goes to `unreadable`, and the next is read."""
    for is_stream, group in groupby(sources, lambda source: source.is_stream):
        if is_stream:
            for source in group:
                try:
                    if isinstance(source.location, Camera):
                        raise InputError(f"{source.location} is a camera. Record some of it, and pass that file.")
                    with Video(source.location, scaling) as video:
                        yield from ((source, pixels) for pixels in video)
                except InputError as error:
                    unreadable(error)
        else:
            for source, image in load_ahead(lambda source: read_image(str(source.location), scaling), group):
                try:
                    yield source, image.result()
                except InputError as error:
                    unreadable(error)


def _sources_in(argument: str) -> list[Source]:
    # Unlike Path's methods, those of os.path take a name that is too long or out of reach as absent.
    if not os.path.isdir(argument):  # noqa: PTH112
        return _expand(argument)
    sources, others = [], []
    for file in list_files(argument):
        if file.suffix.lower() in IMAGE_SUFFIXES or is_video(file):
            sources.append(Source(file, file.relative_to(argument)))
        elif file.suffix.lower() not in TEXT_SUFFIXES:
            others.append(repr(str(file)))
    if others:
        shown = ", ".join(others[:_NAMES_SHOWN]) + ", ..." * (len(others) > _NAMES_SHOWN)
        log.warning("Passed over as no image or video that edgekit reads: %d (%s).", len(others), shown)
    if not sources:
        raise InputError(f"{argument} holds no image or video. Check the path.")
    return sources


def _expand(source: object) -> list[Source]:
    """Return the sources that a text file or `env:NAME` lists, or else the source itself."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if variable := _VARIABLE.fullmatch(text):
        if variable[1] not in os.environ:
            raise InputError(f"The environment variable {variable[1]} is not set. Set it to a camera's address.")
        content, folder = os.environ[variable[1]], Path()
    elif text.lower().endswith(_LIST_SUFFIXES) and os.path.isfile(text):  # noqa: PTH113 (Path's can raise)
        content, folder = read_text(Path(text)), Path(text).parent
    else:
        return [_to_source(_locate(source))]
    sources = [
        _to_source(_locate_entry(match[3], folder, f"Line {number} of {text}"), match[1])
        for number, line in enumerate(content.split("\n"), 1)
        if line.strip() and not line.strip().startswith("#") and (match := _LINE.fullmatch(line.strip()))
    ]
    if not sources:
        raise InputError(f"{text} lists no camera. Write one a line, as ADDRESS or as NAME = ADDRESS.")
    return sources


def _to_source(location: Path | Camera, name: str | None = None) -> Source:
    own = location.name if isinstance(location, Path) else location.file_name
    return Source(location, Path(as_file_name(name) + Path(own).suffix if name else own), name)


def _single_location(source: object) -> Path | Camera:
    first, *others = _expand(source)
    if others:
        raise InputError(f"{source} lists several sources, so one name cannot stand for it. Pass it without a name.")
    return first.location


def _locate_entry(text: str, folder: Path, place: str) -> Path | Camera:
    """Resolve a line of a list. Errors give its `place` and never quote it, since it may hold a password."""
    if os.path.isfile(folder / text):  # noqa: PTH113
        return folder / text
    try:
        camera = parse_camera(text)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if not camera:
        raise InputError(f"{place} names no file and no camera. Write ADDRESS, or NAME = ADDRESS.")
    return camera


def _locate(source: object) -> Path | Camera:
    if isinstance(source, Camera):
        return source
    if not isinstance(source, str | int | os.PathLike):
        raise InputError(f"A {type(source).__name__} is not a source. Pass a path, a camera's number or its address.")
    text = str(source) if isinstance(source, int) else os.fspath(source)
    if not isinstance(source, int) and os.path.isfile(text):  # noqa: PTH113
        return Path(text)
    if camera := parse_camera(text):
        return camera
    if os.path.isdir(text):  # noqa: PTH112
        raise InputError(f"{text} is a folder. Pass each of its videos.")
    raise InputError(f"{without_password(text)} does not exist, and is no camera's address. Check the path.")
