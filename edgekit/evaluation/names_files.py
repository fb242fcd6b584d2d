"""Finding the file that holds a YOLO dataset's class names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgekit.errors import InputError
from edgekit.evaluation.locating import absolute_path, written_path
from edgekit.media.names import YAML_SUFFIXES, dataset_settings, read_names

_USUAL_NAMES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_NAMED_FOR_CLASSES = re.compile(
    r".+\.(names|labels)|labels\.txt|data(set)?\.yaml"
    r"|((.*[_. -])?(classes|(class|label|obj)_?(names|list))|names|label_?map)\.(txt|json)",
    re.IGNORECASE,
)
_TELLING_PARTS = 3  # "pets/images/val" tells a dataset from others, and "images/val" does not


def find_names_file(labels: Path, images: Path, label_files: Iterable[Path]) -> Path | None:
    """A YAML file whose splits include `images`, or another list of classes, in the nearest folder that has one."""
    images, taken = absolute_path(images), set(map(absolute_path, label_files))
    near = [*_dataset_folders(absolute_path(labels), "labels"), *_dataset_folders(images, "images")]
    for folder in dict.fromkeys([*near, *near[-1].parents[:2]]):
        entries = []
        with suppress(OSError):  # a folder above the dataset need not be readable
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path not in taken)
        yaml_files = (path for path in entries if path.suffix.lower() in YAML_SUFFIXES)
        settings = {path: held for path in yaml_files if (held := dataset_settings(path)) is not None}
        if files := [path for path, held in settings.items() if _names_images(held, folder, images)]:
            return _agreed(files)
        if folder in near:
            files = [path for path, held in settings.items() if not _of_another_dataset(held, folder, images)]
            if files := sorted({*files, *filter(named_for_classes, entries)}):
                return _agreed(files)
    return None


def named_for_classes(path: Path) -> bool:
    return bool(_NAMED_FOR_CLASSES.fullmatch(path.name)) and path.is_file()


def _agreed(files: Sequence[Path]) -> Path:
    """Files of a usual name must agree. Any others then count only if they put the same classes in another order."""
    first, *rest = usual = [path for path in files if path.name in _USUAL_NAMES] or files
    names = _folded_names(first)
    rivals = [path for path in rest if _folded_names(path) != names]
    for path in sorted(set(files).difference(usual)):
        with suppress(InputError):
            if (theirs := _folded_names(path)) != names and sorted(theirs) == sorted(names):
                rivals.append(path)
    if rivals:
        raise InputError(f"{first} and {rivals[0]} list different classes. Pass the labels' own as --names.")
    return first


def _folded_names(path: Path) -> list[str]:
    return [name.casefold() for name in read_names(path)]


def _dataset_folders(folder: Path, usual_name: str) -> list[Path]:
    """It and the folders above it: two, or all up to the one that holds `images` or `labels`."""
    chain = [folder, *folder.parents]
    depth = next((index + 1 for index, one in enumerate(chain) if one.name == usual_name), 0)
    return chain[: max(depth, 2) + 1]


def _names_images(settings: Mapping[str, Any], folder: Path, images: Path) -> bool:
    """Whether a split of an Ultralytics YAML file in `folder` is `images`. Its paths may be another machine's."""
    root = written_path(settings.get("path", ""))
    splits = [settings.get(key, []) for key in ("train", "val", "test")]
    entries = [written_path(entry) for split in splits for entry in (split if isinstance(split, list) else [split])]
    for start in (root, root.name, Path("datasets", root.name)):
        for entry in entries:
            path = absolute_path(folder / start / entry)
            if path == images or (root / entry).parts[-_TELLING_PARTS:] == images.parts[-_TELLING_PARTS:]:
                return True
            if path.suffix == ".txt" and path.parent != folder and path.parent in images.parents:  # a list of images
                return True
    return False


def _of_another_dataset(settings: Mapping[str, Any], folder: Path, images: Path) -> bool:
    """Whether a YAML file's `path` is elsewhere. One beside `images/` or its own `val` is of a renamed dataset."""
    if written_path(settings.get("path", "")).name in ("", "..", *images.parts) or folder not in images.parents:
        return False
    return images.parts[len(folder.parts)] not in ("images", *written_path(settings.get("val", "")).parts[:1])
