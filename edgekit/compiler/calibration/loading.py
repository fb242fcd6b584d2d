"""Reading `--calib`: a folder of images, a video, or a folder with one subfolder for each of the model's inputs."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.bundle import Scaling
from edgekit.compiler.calibration.lazy import LazySamples
from edgekit.compiler.calibration.selection import Thumbnail, pick_varied, thumbnail
from edgekit.compiler.memory import reclaim
from edgekit.compiler.spool import Spool
from edgekit.errors import InputError
from edgekit.media.depth import FlattenedError
from edgekit.media.images import find_images, read_image
from edgekit.progress import Progress, silent, tracked
from edgekit.video.video_file import Video, is_video

MAX_FRAMES = 128
MAX_EXAMINED = 2048  # of a larger folder or video, this many at even intervals

_STAGE = "Reading calibration frames"
_NAMES_SHOWN = 10

Files = tuple[Path, ...]
Size = tuple[int, int]  # width and height


@dataclass
class CalibrationStats:
    """What became of the frames."""

    found: int = 0
    examined: int = 0
    used: int = 0
    blank: int = 0
    duplicates: int = 0
    unreadable: list[str] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)

    def left_out(self) -> list[str]:
        counted = [(self.blank, "blank"), (self.duplicates, "duplicate")]
        named = [(self.unreadable, "unreadable"), (self.unpaired, "unpaired")]
        return [f"{count} {kind}" for count, kind in counted if count] + [
            f"{len(names)} {kind} ({', '.join(names[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)})"
            for names, kind in named
            if names
        ]


class Calibration(LazySamples):
    """Distinct frames, the most varied first. Each is read from disk when it is asked for."""

    def __init__(
        self,
        readers: Sequence[Callable[[], Sample]],
        names: Sequence[str],
        census: CalibrationStats,
        sizes: Iterable[Size],
    ) -> None:
        super().__init__(readers)
        self.names, self.census = names, census
        self.sizes = set(sizes)  # of the first input's frames

    @property
    def notes(self) -> list[str]:
        """What to tell the user."""
        census = self.census
        notes = [f"Calibration frames left out: {', '.join(census.left_out())}."] if census.left_out() else []
        if census.found > census.used + census.blank + census.duplicates + len(census.unreadable):
            notes.append(f"Picked the {census.used} most varied of {census.examined} frames read from {census.found}.")
        return notes

    @property
    def report(self) -> dict[str, Any]:
        return asdict(self.census)


def load_calibration(
    path: str | os.PathLike[str],
    input_names: Sequence[str],
    progress: Progress = silent,
    scaling: Scaling | None = None,
) -> Calibration:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass --calib a folder of images or a video.")
    if path.is_dir():
        return _from_folder(path, input_names, progress, scaling)
    if len(input_names) > 1:
        raise _needs_subfolders(path, input_names)
    if not is_video(path):
        raise InputError(f"{path} is neither a folder nor a video. Pass --calib a folder of images or a video.")
    return _from_video(path, progress, scaling)


def _from_folder(folder: Path, input_names: Sequence[str], progress: Progress, scaling: Scaling | None) -> Calibration:
    census = CalibrationStats()
    files = _paired(folder, input_names, census) if len(input_names) > 1 else [(one,) for one in find_images(folder)]
    if not files:
        raise InputError(f"{folder} holds no images. Put frames from your camera in it, or pass --calib a video file.")
    census.found = len(files)
    thumbnails: dict[int, Thumbnail | None] = {}
    sizes: dict[int, Size] = {}
    evenly = np.unique(np.linspace(0, len(files) - 1, MAX_EXAMINED).round().astype(int)).tolist()
    for index in tracked(evenly, _STAGE, progress):
        images = []
        for file in files[index]:
            try:
                images.append(read_image(file, scaling))
            except FlattenedError:
                raise
            except InputError:
                census.unreadable.append(str(file.relative_to(folder)))
                break
        else:
            thumbnails[index], sizes[index] = thumbnail(images), _size(images[0])
    picked = _pick(folder, thumbnails, census)
    readers = [partial(_read_sample, files[index], scaling) for index in picked]
    names = [str(files[index][0].relative_to(folder)) for index in picked]
    return Calibration(readers, names, census, map(sizes.__getitem__, picked))


def _size(image: NDArray[Any]) -> Size:
    return image.shape[1], image.shape[0]


def _read_sample(files: Files, scaling: Scaling | None) -> Sample:
    return [read_image(file, scaling) for file in files]


def _paired(folder: Path, input_names: Sequence[str], census: CalibrationStats) -> list[Files]:
    """Images belong together if their names are the same apart from the suffix."""
    by_input = []
    for name in input_names:
        if not (folder / name).is_dir():
            raise _needs_subfolders(folder, input_names)
        by_input.append({file.relative_to(folder / name).with_suffix(""): file for file in find_images(folder / name)})
    complete = {key: None for key in by_input[0] if all(key in files for files in by_input)}
    alone = [file for files in by_input for key, file in files.items() if key not in complete]
    census.unpaired = [str(file.relative_to(folder)) for file in alone]
    if alone and not complete:
        raise _needs_subfolders(folder, input_names)
    return [tuple(files[key] for files in by_input) for key in complete]


def _from_video(path: Path, progress: Progress, scaling: Scaling | None) -> Calibration:
    census = CalibrationStats()
    picked = _pick(path, _video_thumbnails(path, progress, scaling, census), census)
    reclaim()  # the first decoder's frames
    # Seeking is slow and inexact, so the picked frames wait on disk.
    spool, readers, sizes = Spool(), {}, []
    with Video(path, scaling) as video:
        video.limit_memory()
        # Unlike a loop, `map` lets go of each frame before the next one is decoded.
        stored = map(lambda frame: (spool.add(frame), _size(frame)), video.frames_at(picked))  # noqa: C417
        for index, (read, size) in zip(tracked(sorted(picked), "Picking frames", progress), stored, strict=True):
            readers[index] = partial(_read_frame, read)
            sizes.append(size)
    names = [f"{path.name}, frame {index}" for index in picked]
    return Calibration([readers[index] for index in picked], names, census, sizes)


def _video_thumbnails(
    path: Path, progress: Progress, scaling: Scaling | None, census: CalibrationStats
) -> dict[int, Thumbnail | None]:
    thumbnails: dict[int, Thumbnail | None] = {}
    interval = 1
    with Video(path, scaling) as video:
        video.limit_memory()
        for picture in video.pictures():
            index = census.found
            progress(_STAGE, index, max(video.frame_count, index + 1))
            census.found += 1
            if index % interval == 0:
                thumbnails[index] = thumbnail([picture.to_bgr()])
            del picture  # before the next one is decoded
            if len(thumbnails) > MAX_EXAMINED:  # the header's length cannot be trusted, so thin out on the way
                interval *= 2
                thumbnails = {kept: small for kept, small in thumbnails.items() if kept % interval == 0}
    progress(_STAGE, census.found, census.found)
    return thumbnails


def _read_frame(read: Callable[[], NDArray[Any]]) -> Sample:
    return [read()]


def _pick(source: Path, thumbnails: dict[int, Thumbnail | None], census: CalibrationStats) -> list[int]:
    usable = {index: small for index, small in thumbnails.items() if small is not None}
    census.examined, census.blank = len(thumbnails) + len(census.unreadable), len(thumbnails) - len(usable)
    if not usable:
        raise InputError(
            f"{source} has no usable frame: {', '.join(census.left_out())}."
            " Calibrate on real frames that show what the model is to find."
        )
    positions, census.duplicates = pick_varied(list(usable.values()), MAX_FRAMES)
    census.used, indices = len(positions), list(usable)
    return [indices[position] for position in positions]


def _needs_subfolders(path: Path, input_names: Sequence[str]) -> InputError:
    return InputError(
        f"The model takes {len(input_names)} images, and {path} does not hold them in pairs. Pass --calib a folder with"
        f" the subfolders {' and '.join(input_names)}, in which the images that belong together have the same name."
    )
