"""A decoded video frame, in a pixel format that the Detector reads as it is."""

import math
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle import Scaling
from edgekit.media.depth import to_bytes
from edgekit.media.limits import check_size
from edgekit.video.geometry import AS_STORED, Geometry

if TYPE_CHECKING:
    from av import VideoFormat, VideoFrame, VideoStream

_NATIVE = {"yuv420p": ("nv12", "nv12"), "nv12": ("nv12", "nv12"), "yuyv422": ("yuyv422", "yuyv")}
_BT601 = (2, 5, 6)  # FFmpeg's colour spaces: unspecified, BT.470BG and SMPTE 170M
FULL_RANGE = 2
_SENSOR_BITS = 14  # colour of 10 or 12 bits is ordinary video


class Picture(NamedTuple):
    pixels: NDArray[Any]
    color: str  # bgr, bgrx, nv12 or yuyv
    time: float  # seconds: from a file's start, or on time.monotonic()'s clock for a camera

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.pixels.shape[:2]
        return width, height // 3 * 2 if self.color == "nv12" else height

    def to_bgr(self) -> NDArray[Any]:
        if self.color == "bgr":
            return self.pixels
        import cv2

        codes = {"bgrx": cv2.COLOR_BGRA2BGR, "nv12": cv2.COLOR_YUV2BGR_NV12, "yuyv": cv2.COLOR_YUV2BGR_YUYV}
        codes["gray"] = cv2.COLOR_GRAY2BGR
        return cv2.cvtColor(self.pixels, codes[self.color])


class Decoded(NamedTuple):
    """A frame as either decoder gives it."""

    stored: Picture  # with more than 8 bits, it is uint16 and its colour is gray or bgr
    geometry: Geometry = AS_STORED
    bits: int = 8

    def shown(self, name: object, scaling: Scaling | None) -> Picture:
        """In 8 bits, upright and with square pixels."""
        picture = self.stored
        check_size(name, *picture.size)
        if self.bits > 8:
            picture = picture._replace(pixels=to_bytes(picture.pixels, name, scaling, self.bits))
        elif self.geometry == AS_STORED:
            return picture
        return Picture(self.geometry.apply(picture.to_bgr(), name), "bgr", picture.time)


class Converter:
    """Reads one stream's FFmpeg frames. Make it before the first is decoded."""

    def __init__(self, stream: "VideoStream") -> None:
        from av.sidedata.sidedata import SideDataContainer
        from av.video.reformatter import VideoReformatter

        self._reformatter, self._codec = VideoReformatter(), stream.codec_context
        # In PyAV 17, `frame.side_data` is a reference cycle, which keeps frames until the garbage collector runs.
        self._side_data: Any = SideDataContainer
        self._orientation = AS_STORED
        self._bits: dict[str, int] = {}  # by pixel format
        # A container's pixel aspect overrules the bitstream's, which may change along with the frames' size.
        self._aspect = stream.sample_aspect_ratio
        self._aspect_is_fixed = self._aspect and self._aspect != self._codec.sample_aspect_ratio

    def __call__(self, frame: "VideoFrame", time: float) -> Decoded:
        if (name := frame.format.name) not in self._bits:
            self._bits[name] = _count_bits(frame.format)
        geometry, bits = self.geometry(frame), self._bits[name]
        # The Detector reads YUV as limited-range BT.601. Anything else would come out in the wrong colours.
        usual = frame.colorspace in _BT601 and frame.color_range != FULL_RANGE
        whole = geometry == AS_STORED and not (frame.width % 2 or frame.height % 2)
        layout, color = (usual and whole and _NATIVE.get(name)) or ("bgr24", "bgr")
        if bits > 8:
            layout, color = ("gray16le", "gray") if len(frame.format.components) < 3 else ("bgr48le", "bgr")
        pixels: Any = self._reformatter.reformat(frame, format=layout, threads=1).to_ndarray()
        pixels = pixels >> (16 - bits) if 8 < bits < 16 else np.ascontiguousarray(pixels)
        return Decoded(Picture(pixels, color, time), geometry, bits)

    def geometry(self, frame: "VideoFrame") -> Geometry:
        """A bitstream states its orientation with a key frame, and that lasts until the next one."""
        self._orientation = self._stated_orientation(frame) or (AS_STORED if frame.key_frame else self._orientation)
        if not self._aspect_is_fixed and (frame.width, frame.height) == (self._codec.width, self._codec.height):
            self._aspect = self._codec.sample_aspect_ratio
        return Geometry(float(self._aspect or 1), *self._orientation[1:])

    def _stated_orientation(self, frame: "VideoFrame") -> Geometry | None:
        try:
            side_data = self._side_data(frame)
        except ValueError:  # PyAV 17 does not know every kind of side data
            cosine, sine = math.cos(math.radians(frame.rotation)), math.sin(math.radians(frame.rotation))
            return Geometry.from_matrix((cosine, -sine, 0, sine, cosine))
        matrix = side_data.get("DISPLAYMATRIX") if len(side_data) else None
        return None if matrix is None else Geometry.from_matrix(struct.unpack("9i", matrix))


def _count_bits(layout: "VideoFormat") -> int:
    """The bits of a format that may hold a sensor's counts, or 8 for ordinary video."""
    components = layout.components
    bits = min(components[0].bits, 16)
    return bits if bits >= _SENSOR_BITS or (bits > 8 and len(components) < 3) else 8
