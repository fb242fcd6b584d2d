"""Finding the images that a label file names, inside the folder that the user gave."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from edgekit.errors import InputError
from edgekit.media.images import find_images


def locate_images(file_names: Sequence[str], folder: Path, file: Path) -> list[Path]:
    """Labelling tools often store a path from another machine or folder, so the end of a path also finds its image."""
    written = [written_path(name) for name in file_names]
    paths = {name: _inside(folder, name) for name in written}
    if lost := [name for name, path in paths.items() if path is None]:
        present = _by_path_end(folder)
        paths |= {name: _closest(name, present, folder) for name in lost}
        if not any((name.name,) in present for name in written):  # "../images/a.jpg", from the labels' own folder
            paths |= {name: folder / name for name in lost if not name.anchor and os.path.isfile(folder / name)}  # noqa: PTH113
    found = [path for name in written if (path := paths[name])]
    if missing := [text for text, name in zip(file_names, written, strict=True) if not paths[name]]:
        raise InputError(
            f"{len(missing)} of the {len(written)} images in {file} are not in {folder}, or are there more than once,"
            f" such as {missing[0]!r}. Pass the folder that the file names start from as --images."
        )
    first_name: dict[Path, Path] = {}
    for name, path in zip(written, found, strict=True):
        if first_name.setdefault(path, name) != name:
            raise InputError(
                f"{file} names both {first_name[path]} and {name}, and {folder} has only {path} for them."
                " Pass the folder that the file names start from as --images."
            )
    return found


def written_path(text: object) -> Path:
    """A path from a label or dataset file, which may have been written on Windows."""
    return Path(PureWindowsPath(str(text)).as_posix())


def absolute_path(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (links are kept)


def _inside(folder: Path, name: Path) -> Path | None:
    root, path = absolute_path(folder), absolute_path(folder / name)
    if path.is_relative_to(root) and os.path.isfile(path):  # noqa: PTH113 (never raises)
        return folder / path.relative_to(root)
    return None


def _by_path_end(folder: Path) -> dict[tuple[str, ...], list[Path]]:
    """The folder's images by their name, by their name and parent, and so on."""
    images = defaultdict(list)
    for path in find_images(folder):
        parts = path.absolute().parts
        for start in range(len(parts)):
            images[parts[start:]].append(path)
    return dict(images)


def _closest(name: Path, images: Mapping[tuple[str, ...], list[Path]], folder: Path) -> Path | None:
    """The image whose path ends most like `name`. Of equals, the one with no other subfolder before that end."""
    end = next((name.parts[start:] for start in range(len(name.parts)) if name.parts[start:] in images), None)
    if end is None:
        return None
    equals = images[end]
    return equals[0] if len(equals) == 1 else next((path for path in equals if path == folder.joinpath(*end)), None)
