"""Telling blank and duplicate frames, and picking the most varied ones, from thumbnails."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample

Thumbnail = NDArray[np.uint8]

_SIDE = 48
_BLANK_SIDE = 192  # fine enough that a speck in an empty sky still shows
_BLANK_LEVELS = 8
_SAME_LEVELS = 4  # what saving a JPEG again can change


def thumbnail(images: Sample) -> Thumbnail | None:
    """One row of pixels, or None if every image is flat apart from sensor noise."""
    reduced = [cv2.resize(image, (_BLANK_SIDE, _BLANK_SIDE), interpolation=cv2.INTER_AREA) for image in images]
    if all(np.ptp(plane) <= _BLANK_LEVELS for image in reduced for plane in cv2.split(image)):
        return None
    return np.concatenate(
        [cv2.resize(image, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).ravel() for image in reduced]
    )


def pick_varied(thumbnails: Sequence[Thumbnail], limit: int) -> tuple[list[int], int]:
    """The positions of up to `limit` frames, each the least like those before it, and how many others repeat one."""
    distances = np.full(len(thumbnails), np.inf)  # to the nearest pick; negative once picked or known to repeat one
    picked: list[int] = []
    while len(picked) < limit and distances.max() >= 0:
        picked.append(int(distances.argmax()))
        newest = thumbnails[picked[-1]]
        for index in np.flatnonzero(distances >= 0).tolist():
            same = cv2.norm(newest, thumbnails[index], cv2.NORM_INF) <= _SAME_LEVELS
            distances[index] = -1 if same else min(distances[index], cv2.norm(newest, thumbnails[index], cv2.NORM_L1))
    return picked, int((distances < 0).sum()) - len(picked)
