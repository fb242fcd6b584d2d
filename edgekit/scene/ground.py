"""Mapping between pixels and places on flat ground."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from edgekit.arguments import Array, coordinates, positive, shaped
from edgekit.errors import InputError
from edgekit.tasks.detection.detections import Detections

_MAX_FIT_ERROR = 0.02  # of the marked pixels' extent


class Pose(NamedTuple):
    """Where one set of ground axes lies in another: a platform in the world, or a camera on its platform."""

    x: float = 0.0
    y: float = 0.0
    yaw: float = 0.0  # radians, anticlockwise as seen from above

    def to_outer(self, points: ArrayLike) -> Array:
        """Convert points from these axes to those that they lie in."""
        x, y = coordinates(points)
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return np.stack([cos * x - sin * y + self.x, sin * x + cos * y + self.y], axis=-1)

    def to_inner(self, points: ArrayLike) -> Array:
        """Convert points from the outer axes to these."""
        x, y = coordinates(points)
        return Pose(yaw=-self.yaw).to_outer(np.stack([x - self.x, y - self.y], axis=-1))


class Ground(ABC):
    """How a camera sees the ground. Where a pixel shows no ground, or a place is out of view, the answer is NaN."""

    @abstractmethod
    def to_ground(self, pixels: ArrayLike) -> Array:
        """Return the place on the ground that each (x, y) pixel shows."""

    @abstractmethod
    def to_pixels(self, places: ArrayLike) -> Array:
        """Return the pixel that shows each (x, y) place on the ground."""

    @abstractmethod
    def feet(self, xyxy: ArrayLike) -> Array:
        """Return the pixel at which each box meets the ground."""

    def positions(self, found: Detections) -> Array:
        """Return where each object stands, with the shape (N, 2)."""
        return self.to_ground(self.feet(found.xyxy))

    def sizes(self, found: Detections) -> Array:
        """Return the ground that each box spans across and down, as (N, 2). This is the size of what lies flat."""
        left, top, right, bottom = coordinates(found.xyxy, 4)
        x, y = (left + right) / 2, (top + bottom) / 2
        ends = self.to_ground(np.array([[left, x, right, x], [y, top, y, bottom]]).T)
        return np.linalg.norm(ends[:, :2] - ends[:, 2:], axis=2)


class Scale(Ground):
    """A camera that looks straight down, in whose image something `length` long spans `pixels`.

    On the ground, x is to the image's right and y to its top. Both arguments must be above 0.
    """

    def __init__(self, length: float, pixels: float = 1.0) -> None:
        self._step = np.array((1, -1)) * positive("length", length) / positive("pixels", pixels)

    def to_ground(self, pixels: ArrayLike) -> Array:
        """Return the place that each pixel shows."""
        return np.stack(list(coordinates(pixels)), axis=-1) * self._step

    def to_pixels(self, places: ArrayLike) -> Array:
        """Return the pixel that shows each place."""
        return np.stack(list(coordinates(places)), axis=-1) / self._step

    def feet(self, xyxy: ArrayLike) -> Array:
        """Return each box's centre."""
        left, top, right, bottom = coordinates(xyxy, 4)
        return np.stack([left + right, top + bottom], axis=-1) / 2


class Homography(Ground):
    """An upright camera without distortion, at any tilt, calibrated from four or more marks on the ground.

    Args:
        pixels: Each mark's (x, y) in the image.
        places: Each mark's (x, y) on the ground, in any unit.

    Raises:
        InputError: The marks are too few or lie on a line, or the fit misses one by over 2% of their extent.
    """

    def __init__(self, pixels: ArrayLike, places: ArrayLike) -> None:
        seen = shaped("pixels", pixels, None, 2)
        surveyed = shaped("places", places, len(seen), 2)
        if len(seen) < 4:
            raise InputError(f"A homography needs at least 4 marks, and there are {len(seen)}. Mark more.")
        # OpenCV fits in FP32, in which map coordinates in the millions have no centimetres.
        origin = surveyed.mean(axis=0)
        forward = (
            cv2.findHomography(seen, surveyed - origin)[0]
            if _encloses_area(seen) and _encloses_area(surveyed)
            else None
        )
        if forward is None or np.linalg.matrix_rank(forward) < 3:
            raise InputError("The marks lie on a line, or all but one do. Use four that enclose an area.")
        self._origin = origin
        self._forward = forward * np.sign(forward[2] @ (*seen.mean(axis=0), 1))  # positive below the horizon
        self._backward = np.linalg.inv(self._forward)
        misses = np.linalg.norm(self.to_pixels(surveyed) - seen, axis=1)
        if not misses.max() <= _MAX_FIT_ERROR * np.ptp(seen, axis=0).max():
            raise InputError(
                "No view of flat ground puts these places at these pixels."
                " Check that both lists have the same order, and undistort a wide lens first."
            )

    def to_ground(self, pixels: ArrayLike) -> Array:
        """Return the place that each pixel shows, or NaN above the horizon."""
        return _project(self._forward, *coordinates(pixels)) + self._origin

    def to_pixels(self, places: ArrayLike) -> Array:
        """Return the pixel that shows each place, or NaN behind the camera."""
        x, y = coordinates(places)
        return _project(self._backward, x - self._origin[0], y - self._origin[1])

    def feet(self, xyxy: ArrayLike) -> Array:
        """Return the middle of each box's lower edge."""
        left, _, right, bottom = coordinates(xyxy, 4)
        return np.stack([(left + right) / 2, bottom], axis=-1)


def _encloses_area(points: Array) -> bool:
    """Return whether the points still enclose an area when any one of them is left out."""
    centred = points - points.mean(axis=0)
    rest = centred.T @ centred - centred[:, :, None] * centred[:, None] * len(points) / (len(points) - 1)
    narrow, wide = np.linalg.eigvalsh(rest).T
    return bool((narrow > 1e-8 * wide).all())


def _project(matrix: Array, x: Array, y: Array) -> Array:
    across, along, depth = (row[0] * x + row[1] * y + row[2] for row in matrix.tolist())
    depth = np.where(depth > 0, depth, np.nan)
    return np.stack([across / depth, along / depth], axis=-1)
