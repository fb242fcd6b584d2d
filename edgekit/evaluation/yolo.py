"""Labels in YOLO's text format: a file an image, and a line an object."""

import logging
import os
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgekit.errors import InputError
from edgekit.evaluation.labels import OVERHANG, Dataset, LabelledImage, Labels
from edgekit.evaluation.names_files import find_names_file, named_for_classes
from edgekit.media.files import find_files, read_text
from edgekit.media.images import find_images, image_size
from edgekit.media.names import read_names

log = logging.getLogger("edgekit")

_FEWEST_POSES = 5


def read_yolo(
    images: str | os.PathLike[str],
    labels: str | os.PathLike[str] | None = None,
    names: str | os.PathLike[str] | None = None,
) -> Dataset:
    """`labels` mirrors the folder `images`. An image with no label file shows no object."""
    images = Path(images)
    if not (paths := find_images(images)):
        raise InputError(f"{images} holds no image. Pass the folder of the labelled images as --images.")
    folder = _usual_label_folder(images) if labels is None else Path(labels)
    files, others = _label_files(images, paths, folder)
    if not any(files):
        raise InputError(
            f"{folder} has no label file for any image in {images}, such as {paths[0].stem}.txt."
            " Pass the labels' folder as --yolo, or a COCO file as --coco."
        )
    if unlabelled := files.count(None):
        log.warning("%d of %d images have no label file, and count as showing no object.", unlabelled, len(paths))
    names_file = find_names_file(folder, images, filter(None, files)) if names is None else Path(names)
    if names is None and names_file:
        log.info("The labels' class names are read from %s.", names_file)
    given = names_file and names_file.resolve()
    if orphans := [path for path in others if not named_for_classes(path) and path.resolve() != given]:
        log.warning("%d text files, such as %s, belong to no image and are left out.", len(orphans), orphans[0])
    class_names = None if names_file is None else dict(enumerate(read_names(names_file)))
    by_image = [_read_objects(file, len(class_names or ())) if file else [] for file in files]
    if _are_poses([points for objects in by_image for _, points in objects]):
        raise InputError(
            f"Each label in {folder} is a box followed by keypoints, which is not read as YOLO text."
            " Pass COCO labels as --coco, or keep only the first five values of each line."
        )
    labelled = []
    for path, objects in zip(paths, by_image, strict=True):
        size = image_size(path)
        outlines = [np.reshape(points, (-1, 2)) * size for _, points in objects]
        boxes = Labels.of([[*one.min(axis=0), *one.max(axis=0)] for one in outlines], [kind for kind, _ in objects])
        masks = np.fromiter(([one.ravel().tolist()] if len(one) > 2 else None for one in outlines), object)
        labelled.append(LabelledImage(path, size, replace(boxes, masks=masks)))
    return Dataset(labelled, class_names, names_file, len(orphans))


def _are_poses(objects: list[tuple[float, ...]]) -> bool:
    """Keypoints with no visibility look like polygons, but are as many in every line and lie in the line's box."""
    counts = set(map(len, objects))
    if len(objects) < _FEWEST_POSES or len(counts) > 1 or counts.pop() <= 8:  # 8 values are an oriented box
        return False
    centres, sizes, points = np.split(np.reshape(objects, (len(objects), -1, 2)), [1, 2], axis=1)
    inside = (np.abs(points - centres) <= sizes / 2 + OVERHANG).all(axis=2)
    return bool(np.mean(inside | ~points.any(axis=2)) > 0.95)  # an unseen keypoint is written as 0 0


def _usual_label_folder(images: Path) -> Path:
    """`labels/val` for `images/val`, where there is one; else the labels lie beside their images."""
    path = images.absolute()
    for parent in (path, *path.parents):
        if parent.name == "images" and (folder := parent.with_name("labels") / path.relative_to(parent)).is_dir():
            return folder
    return images


def _label_files(images: Path, paths: list[Path], folder: Path) -> tuple[list[Path | None], list[Path]]:
    """Each image's label file, and the text files that are left. Windows and macOS let the names differ in case."""
    files = {path.relative_to(folder).with_suffix(""): path for path in find_files(folder, {".txt"})}
    stems = [path.relative_to(images).with_suffix("") for path in paths]
    others = {_folded(stem): files[stem] for stem in sorted(files.keys() - set(stems))}
    own = [files.get(stem) or others.get(_folded(stem)) for stem in stems]
    return own, sorted(set(files.values()).difference(own))


def _folded(stem: Path) -> str:
    return unicodedata.normalize("NFC", str(stem)).casefold()


def _read_objects(path: Path, classes: int) -> list[tuple[int, tuple[float, ...]]]:
    objects = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if fields := line.partition("#")[0].split():
            try:
                objects.append(_parse_object([float(field) for field in fields], classes))
            except ValueError as error:
                raise InputError(
                    f"Line {number} of {path} is not a YOLO label: {error}. Write `class x y width height` with"
                    " spaces between them, and the box's centre and size as fractions of the image."
                ) from None
    return list(dict.fromkeys(objects))  # a repeated line is one object


def _parse_object(values: list[float], classes: int) -> tuple[int, tuple[float, ...]]:
    """The class and the points, as fractions: a box's two corners, or a polygon's."""
    class_id, *numbers = values
    if not (class_id.is_integer() and 0 <= class_id < 1 << 31):
        raise ValueError(f"{class_id:g} is not a class id")
    if classes and class_id >= classes:
        raise ValueError(f"its class is {class_id:g}, and the {classes} class names end at {classes - 1}")
    if len(numbers) != 4 and (len(numbers) < 6 or len(numbers) % 2):
        raise ValueError(f"it has {len(values)} values")
    if outside := [number for number in numbers if not -OVERHANG <= number <= 1 + OVERHANG]:
        raise ValueError(f"{outside[0]:g} is not between 0 and 1")
    if len(numbers) > 4:
        return int(class_id), tuple(numbers)
    x, y, width, height = numbers
    if min(width, height) < 0:
        raise ValueError("its size is negative")
    return int(class_id), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
