"""How a player shows a video's stored pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from edgekit.media.limits import check_size


class Geometry(NamedTuple):
    """The steps in their order. The last three give all eight orientations."""

    pixel_aspect: float = 1.0  # a pixel's width over its height
    transposed: bool = False
    mirrored: bool = False  # left to right
    flipped: bool = False  # top to bottom

    @classmethod
    def from_matrix(cls, matrix: Sequence[float]) -> "Geometry":
        """The orientation nearest to a display matrix, which moves (x, y) to (a x + c y, b x + d y)."""
        a, b, _, c, d = matrix[:5]
        return cls(1.0, True, c < 0, b < 0) if abs(b) > abs(a) else cls(1.0, False, a < 0, d < 0)

    def apply(self, pixels: NDArray[Any], name: object) -> NDArray[Any]:
        """Pixels are made square by stretching one side, so that no detail is lost."""
        import cv2

        height, width = pixels.shape[:2]
        size = round(width * max(1, self.pixel_aspect)), round(height / min(1, self.pixel_aspect))
        if size != (width, height):
            check_size(f"{name}, with its pixel aspect of {self.pixel_aspect:g},", *size)
            pixels = cv2.resize(pixels, size)
        if self.transposed:
            pixels = cv2.transpose(pixels)
        if self.mirrored or self.flipped:
            pixels = cv2.flip(pixels, -1 if self.mirrored and self.flipped else int(self.mirrored))
        return pixels


AS_STORED = Geometry()
