"""Reading labels in COCO's JSON format, and finding the images that they name."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgekit.errors import InputError, option
from edgekit.evaluation.dataset import OVERHANG, Dataset, LabelledImage, Labels, absolute_path, written_path
from edgekit.media.files import read_text
from edgekit.media.images import find_images

log = logging.getLogger("edgekit")

MAX_BYTES = 1 << 30

_MAX_AREA = 1e10
_MIN_CORNER_BOXES = 5


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None
    not_exhaustive_category_ids: list[int] | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.width or 0, self.height or 0


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    area: float | None = None
    attributes: Any = None
    # These are parsed only for a model that predicts them.
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()

    @property
    def rotation(self) -> float:
        """The rotation in degrees, modulo 180, or NaN if it is not a number."""
        given = self.attributes.get("rotation") if isinstance(self.attributes, dict) else None
        try:
            return float(given or 0) % 180
        except (TypeError, ValueError, OverflowError):
            return math.nan


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(file: str | os.PathLike[str], images: str | os.PathLike[str]) -> Dataset:
    """Read a COCO file, all of whose images must be in the folder `images`. Class ids are its category ids."""
    file = Path(file)
    text = read_text(file, MAX_BYTES)
    try:
        document = msgspec.json.decode(text, type=_Document, strict=False)
        _check(document)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{file} is not usable as COCO labels: {error}. Correct it, or export it again.") from None
    _unmark_painted_objects(document.annotations, file)
    by_image = defaultdict(list)
    for annotation in document.annotations:
        by_image[str(annotation.image_id)].append(annotation)
    paths = _locate_images([image.file_name for image in document.images], Path(images), file)
    labelled = [
        LabelledImage(path, image.size, _labels(by_image.pop(str(image.id), []), image.size))
        for image, path in zip(document.images, paths, strict=True)
    ]
    _check_repeats(labelled, file)
    if by_image:
        log.warning("%s has labels for %d images that it does not list. They are left out.", file, len(by_image))
    names = {category.id: str(category.name) for category in document.categories}
    return Dataset(labelled, names, file, len(by_image))


def _check(document: _Document) -> None:
    for kind, entries in (("image", document.images), ("category", document.categories)):
        if repeated := [key for key, count in Counter(str(entry.id) for entry in entries).items() if count > 1]:
            raise ValueError(f"the {kind} id {repeated[0]} is used more than once")
    categories = {category.id for category in document.categories if abs(category.id) < 1 << 31}
    for index, annotation in enumerate(document.annotations):
        if annotation.category_id not in categories:
            raise ValueError(f"annotation {index} has the category {annotation.category_id}, which is not listed")
        if not all(map(math.isfinite, annotation.bbox)) or min(annotation.bbox[2:]) < 0:
            raise ValueError(f"annotation {index} has the box {list(annotation.bbox)}, not [x, y, width, height]")
        if math.isnan(annotation.rotation):
            raise ValueError(f"annotation {index} has a rotation that is not a number of degrees")
        if annotation.rotation and bytes(annotation.segmentation).strip(b'[]{}" \t\n') not in (b"", b"null"):
            raise ValueError(f"annotation {index} has a rotation and a mask, so its box may be that of either")
    if any(image.not_exhaustive_category_ids is not None for image in document.images):
        raise ValueError("as in LVIS, each image is labelled for only some classes, which needs another protocol")
    if document.annotations and all(max(annotation.bbox) <= 1 for annotation in document.annotations):
        raise ValueError("its boxes are fractions of the image, and COCO's are in pixels")
    _check_not_corners(document)


def _check_not_corners(document: _Document) -> None:
    """Refuse boxes given as two corners. Read as sizes, they would reach far out of their images."""
    sizes = {str(image.id): (image.width or math.inf, image.height or math.inf) for image in document.images}
    rows = [(*one.bbox, *sizes[str(one.image_id)]) for one in document.annotations if str(one.image_id) in sizes]
    start, end, size = np.hsplit(np.reshape(rows, (-1, 6)), 3)
    edge = size * (1 + OVERHANG)
    if len(rows) >= _MIN_CORNER_BOXES and ((start <= end) & (end <= edge)).all() and (start + end > edge).any():
        raise ValueError("its boxes are two corners, and COCO's are [x, y, width, height]")


def _unmark_painted_objects(annotations: Sequence[_Annotation], file: Path) -> None:
    """Clear the `iscrowd` that CVAT sets on each painted mask, if some class would otherwise have only crowds."""
    from_cvat = (one for one in annotations if isinstance(one.attributes, dict) and "occluded" in one.attributes)
    painted = [one for one in from_cvat if one.iscrowd and bytes(one.segmentation)[:1] == b"{"]
    if {one.category_id for one in painted} - {one.category_id for one in annotations if not one.iscrowd}:
        log.warning("%s has %d masks from CVAT marked `iscrowd`. Each is scored as one object.", file, len(painted))
        for one in painted:
            one.iscrowd = False


def _check_repeats(images: Sequence[LabelledImage], file: Path) -> None:
    """Refuse an image listed twice with different labels: each entry's objects would be the other's false hits."""
    first: dict[Path, Labels] = {}
    for image in images:
        ours, theirs = image.labels, first.setdefault(image.path, image.labels)
        if not (np.array_equal(ours.xyxy, theirs.xyxy) and np.array_equal(ours.class_id, theirs.class_id)):
            raise InputError(f"{file} lists {image.path} more than once, with different labels. Give it one entry.")


def _labels(annotations: Sequence[_Annotation], size: tuple[int, int]) -> Labels:
    return Labels(
        np.array([_upright_bounds(annotation, size) for annotation in annotations], np.float64).reshape(-1, 4),
        np.array([annotation.category_id for annotation in annotations], np.int64),
        np.array([bool(annotation.iscrowd or annotation.ignore) for annotation in annotations], bool),
        np.array([_area(annotation) for annotation in annotations]),
        np.fromiter((annotation.segmentation for annotation in annotations), object),
        np.fromiter((annotation.keypoints for annotation in annotations), object),
    )


def _upright_bounds(annotation: _Annotation, size: tuple[int, int]) -> tuple[float, ...]:
    """Return a box's upright bounds. CVAT gives a box as it was before its rotation about its centre."""
    x, y, width, height = annotation.bbox
    if not (angle := math.radians(annotation.rotation)):
        return x, y, x + width, y + height
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    centre = np.array([x + width / 2, y + height / 2])
    reach = np.array([width * cos + height * sin, width * sin + height * cos]) / 2
    return tuple(np.clip([centre - reach, centre + reach], 0, [side or math.inf for side in size]).ravel())


def _area(annotation: _Annotation) -> float:
    """Return the stated area, or the box's if the evaluator would skip the stated one, such as some tools' -1."""
    if annotation.area and 0 < annotation.area < _MAX_AREA:
        return annotation.area
    return annotation.bbox[2] * annotation.bbox[3]


def _locate_images(file_names: Sequence[str], folder: Path, file: Path) -> list[Path]:
    """Find each named image in `folder`. The end of a path is enough, as tools often store another machine's."""
    written = [written_path(name) for name in file_names]
    paths = {name: _inside(folder, name) for name in written}
    if lost := [name for name, path in paths.items() if path is None]:
        present = _by_path_end(folder)
        paths |= {name: _closest(name, present, folder) for name in lost}
        if not any((name.name,) in present for name in written):  # "../images/a.jpg", from the labels' own folder
            paths |= {name: folder / name for name in lost if not name.anchor and os.path.isfile(folder / name)}  # noqa: PTH113
    found = [path for name in written if (path := paths[name])]
    fix = f"Pass the folder that the file names start from as {option('images')}."
    if missing := [text for text, name in zip(file_names, written, strict=True) if not paths[name]]:
        raise InputError(
            f"{len(missing)} of the {len(written)} images in {file} are not in {folder}, or are there more than once,"
            f" such as {missing[0]!r}. {fix}"
        )
    first_name: dict[Path, Path] = {}
    for name, path in zip(written, found, strict=True):
        if first_name.setdefault(path, name) != name:
            raise InputError(
                f"{file} names both {first_name[path]} and {name}, and {folder} has only {path} for them. {fix}"
            )
    return found


def _inside(folder: Path, name: Path) -> Path | None:
    root, path = absolute_path(folder), absolute_path(folder / name)
    if path.is_relative_to(root) and os.path.isfile(path):  # noqa: PTH113 (never raises)
        return folder / path.relative_to(root)
    return None


def _by_path_end(folder: Path) -> dict[tuple[str, ...], list[Path]]:
    """Index the folder's images by their name, by their parent and name, and so on."""
    images = defaultdict(list)
    for path in find_images(folder):
        parts = path.absolute().parts
        for start in range(len(parts)):
            images[parts[start:]].append(path)
    return dict(images)


def _closest(name: Path, images: Mapping[tuple[str, ...], list[Path]], folder: Path) -> Path | None:
    """Return the image whose path ends most like `name`. Among equals, take the one directly under `folder`."""
    end = next((name.parts[start:] for start in range(len(name.parts)) if name.parts[start:] in images), None)
    if end is None:
        return None
    equals = images[end]
    return equals[0] if len(equals) == 1 else next((path for path in equals if path == folder.joinpath(*end)), None)
