"""Finding the file that holds a YOLO dataset's class names."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from edgekit.errors import InputError
from edgekit.media.names import YAML_SUFFIXES, dataset_settings, read_names

_NAMED_FOR_CLASSES = re.compile(
    r".+\.(names|labels)|((.*[_. -])?(classes|names|class_?(names|list))|label_?(map|list))\.(txt|json)"
    r"|labels\.txt|data(set)?\.yaml",
    re.IGNORECASE,
)


def find_names_file(labels: Path, images: Path, label_files: Iterable[Path]) -> Path | None:
    """In the nearest folder that has any. Of several there, a YAML file that names `images` wins; others must agree."""
    images, taken = _absolute(images), set(map(_absolute, label_files))
    near = [*_dataset_folders(_absolute(labels), "labels"), *_dataset_folders(images, "images")]
    for folder in dict.fromkeys([*near, near[-1].parent]):
        entries = []
        with suppress(OSError):  # a folder above the dataset need not be readable
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path not in taken)
        settings = {path: dataset_settings(path) for path in entries if path.suffix.lower() in YAML_SUFFIXES}
        files = [path for path, held in settings.items() if held and _names_images(held, folder, images)]
        if not files and folder in near:
            files = [path for path in entries if settings.get(path) is not None or named_for_classes(path)]
        if rivals := [file for file in files[1:] if read_names(file) != read_names(files[0])]:
            raise InputError(f"{files[0]} and {rivals[0]} list different classes. Pass the labels' own as --names.")
        if files:
            return files[0]
    return None


def named_for_classes(path: Path) -> bool:
    return bool(_NAMED_FOR_CLASSES.fullmatch(path.name)) and path.is_file()


def _dataset_folders(folder: Path, usual_name: str) -> list[Path]:
    """It and the folders above it: two, or all up to the one that holds `images` or `labels`."""
    chain = [folder, *folder.parents]
    depth = next((index + 1 for index, one in enumerate(chain) if one.name == usual_name), 0)
    return chain[: max(depth, 2) + 1]


def _names_images(settings: Mapping[str, Any], folder: Path, images: Path) -> bool:
    """Whether a split of an Ultralytics YAML file in `folder` is `images`. Its `path` may be another machine's."""
    root = Path(PureWindowsPath(str(settings.get("path", ""))).as_posix())
    splits = [settings.get(key, []) for key in ("train", "val", "test")]
    return any(
        _absolute(folder / start / PureWindowsPath(str(entry)).as_posix()) == images
        for split in splits
        for entry in (split if isinstance(split, list) else [split])
        for start in (root, root.name)
    )


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (links are kept)
