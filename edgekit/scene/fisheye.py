"""Fisheye lenses, and a fisheye camera that looks straight down."""

import numpy as np
from numpy.typing import ArrayLike

from edgekit.arguments import Array, coordinates, positive, shaped
from edgekit.errors import InputError
from edgekit.scene.ground import Ground, Pose

_POLYNOMIAL_DEGREES = np.linspace(0, 180, 3601)  # steps so fine that interpolating costs under 0.001 pixels


class Lens:
    """Maps pixels to rays (x right, y down, z along the axis) by a calibration table. Beyond the table it gives NaN.

    Args:
        degrees: Angles from the optical axis.
        radii: How far from the centre a ray at each angle meets the image.
        centre: The pixel on the optical axis.
        pixels_per_unit: For radii in millimetres, the image's side divided by the sensor's.

    Raises:
        InputError: The table does not rise steadily, or does not seem to be in degrees and pixels.
    """

    def __init__(self, degrees: ArrayLike, radii: ArrayLike, centre: ArrayLike, pixels_per_unit: float = 1.0) -> None:
        angles = shaped("degrees", degrees, None)
        rows = np.stack([angles, shaped("radii", radii, len(angles))], axis=1)
        rows = np.unique(np.vstack([(0, 0), rows]), axis=0)
        if not np.pi < rows[-1, 0] <= 180:
            raise InputError(f"The table's widest angle is {rows[-1, 0]:g}. Pass degrees from the axis, up to 180.")
        falls = (np.diff(rows, axis=0) <= 0).any(axis=1) | (rows[:-1, 0] < 0)
        if falls.any():
            raise InputError(
                f"The table does not rise steadily from radius 0 at 0 degrees: see {rows[falls.argmax() + 1, 0]:g}"
                " degrees and the row before it. Correct that row."
            )
        self.centre = shaped("centre", centre, 2)
        self._angles = np.radians(rows[:, 0])
        self._radii = rows[:, 1] * positive("pixels_per_unit", pixels_per_unit)
        self._aspect, self._skew = 1.0, 0.0
        if self._radii[-1] < 20:
            raise InputError(
                f"The lens's image is only {self._radii[-1]:.3g} pixels in radius."
                " If its radii are in millimetres, pass pixels_per_unit."
            )

    @classmethod
    def from_polynomial(cls, coefficients: ArrayLike, centre: ArrayLike, pixels_per_unit: float = 1.0) -> "Lens":
        """Build a lens whose radius is k1 t + k2 t^3 + k3 t^5 + ..., with t in radians, as far as that rises."""
        terms, angles = shaped("coefficients", coefficients, None), np.radians(_POLYNOMIAL_DEGREES)
        radii = angles * np.polyval(terms[::-1], angles**2)
        rising = np.append(True, np.logical_and.accumulate(np.diff(radii) > 0))
        if _POLYNOMIAL_DEGREES[rising][-1] < 10:
            raise InputError("The polynomial does not rise from the centre. Pass its odd terms, the lowest first.")
        return cls(_POLYNOMIAL_DEGREES[rising], radii[rising], centre, pixels_per_unit)

    @classmethod
    def from_opencv(cls, matrix: ArrayLike, distortion: ArrayLike) -> "Lens":
        """Build a lens from the K and D of `cv2.fisheye.calibrate`."""
        (fx, skew, x), (_, fy, y), _ = shaped("matrix", matrix, 3, 3).tolist()
        terms = shaped("distortion", np.ravel(distortion), 4)
        # OpenCV puts whole coordinates at pixel centres; boxes put them at pixel corners.
        lens = cls.from_polynomial([1, *terms], (x + 0.5, y + 0.5), positive("fx", fx))
        lens._aspect, lens._skew = positive("fy", fy) / fx, skew / fx
        return lens

    def to_rays(self, pixels: ArrayLike) -> Array:
        """Return the unit ray that each pixel sees."""
        u, v = coordinates(pixels)
        y = (v - self.centre[1]) / self._aspect
        x = u - self.centre[0] - self._skew * y
        radius = np.sqrt(x * x + y * y)
        angle = np.interp(radius, self._radii, self._angles, right=np.nan)
        scale = np.sin(angle) / np.maximum(radius, 1e-12)
        return np.stack([x * scale, y * scale, np.cos(angle)], axis=-1)

    def to_pixels(self, rays: ArrayLike) -> Array:
        """Return the pixel at which each ray, of any length, meets the image."""
        x, y, z = coordinates(rays, 3)
        off_axis = np.hypot(x, y)
        radius = np.interp(np.arctan2(off_axis, z), self._angles, self._radii, right=np.nan)
        scale = radius / np.maximum(off_axis, 1e-300)
        return np.stack([(x + self._skew * y) * scale, self._aspect * y * scale], axis=-1) + self.centre


class FisheyeCamera(Ground):
    """A fisheye camera that looks straight down. Places start below it, with x to the image's right and y to its top.

    Args:
        lens: Its calibration.
        height: Its height above the ground, which sets the unit of places.
        mount: Where its axes lie on a platform. Places are then in the platform's axes.
    """

    def __init__(self, lens: Lens, height: float, mount: Pose | None = None) -> None:
        self.lens, self.height = lens, positive("height", height)
        self.mount = Pose(*shaped("mount", Pose() if mount is None else mount, 3).tolist())

    def to_ground(self, pixels: ArrayLike) -> Array:
        """Return the place that each pixel shows, or NaN above the horizon."""
        x, y, z = coordinates(self.lens.to_rays(pixels), 3)
        reach = self.height / np.where(z > 1e-9, z, np.nan)
        return self.mount.to_outer(np.stack([x * reach, -y * reach], axis=-1))

    def to_pixels(self, places: ArrayLike) -> Array:
        """Return the pixel that shows each place, or NaN beyond the lens's calibration."""
        x, y = coordinates(self.mount.to_inner(places))
        return self.lens.to_pixels(np.stack([x, -y, np.full_like(x, self.height)], axis=-1))

    def feet(self, xyxy: ArrayLike) -> Array:
        """Return where each box's edge meets the line to the image's centre, from which upright objects point away."""
        left, top, right, bottom = coordinates(xyxy, 4)
        x, y = (left + right) / 2 - self.lens.centre[0], (top + bottom) / 2 - self.lens.centre[1]
        across, down = (right - left) / np.maximum(abs(x), 1e-9), (bottom - top) / np.maximum(abs(y), 1e-9)
        return self._inward(x, y, np.minimum(across, down) / 2)

    def radial_feet(self, boxes: ArrayLike) -> Array:
        """Return the feet of radius-aligned boxes: centre x, centre y, width across the radius and height along it."""
        u, v, _, length = coordinates(boxes, 4)
        x, y = u - self.lens.centre[0], v - self.lens.centre[1]
        return self._inward(x, y, length / 2 / np.maximum(np.hypot(x, y), 1e-9))

    def _inward(self, x: Array, y: Array, share: Array) -> Array:
        """Return the pixels that lie this share of the way from these offsets to the centre, and never beyond it."""
        rest = np.maximum(1 - share, 0)
        return np.stack([x * rest + self.lens.centre[0], y * rest + self.lens.centre[1]], axis=-1)
