"""Checking that an array is a frame, and telling its pixel format."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.media.limits import MAX_SIDE

TENSOR = "tensor"  # the format of an Engine's input, which is fed as it is
_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory

# By the colour that the caller names and the channels that the array has.
_FORMATS = {
    ("bgr", 3): "bgr",
    ("bgr", 4): "bgrx",
    ("bgr", 1): "gray",
    ("rgb", 3): "rgb",
    ("rgb", 4): "rgbx",
    ("rgb", 1): "gray",
    ("bgrx", 4): "bgrx",
    ("bgra", 4): "bgrx",
    ("rgbx", 4): "rgbx",
    ("rgba", 4): "rgbx",
    ("gray", 1): "gray",
    ("grey", 1): "gray",
    ("nv12", 1): "nv12",
    ("yuyv", 2): "yuyv",
}
_REVERSED = {"bgr": "rgb", "rgb": "bgr"}


class Frame(NamedTuple):
    pixels: Any  # uint8, in host or device memory, with any strides
    format: str  # bgr, rgb, bgrx, rgbx, gray, nv12 or yuyv
    width: int
    height: int
    left: int = 0  # where the part that is read starts, for a tile
    top: int = 0


def describe(pixels: Any, color: str = "bgr") -> Frame:
    """Check an array in host or device memory."""
    shape = pixels.shape
    if pixels.dtype != np.uint8:
        if pixels.dtype == np.uint16:
            raise InputError(
                "The frame holds uint16 values. Pass uint8 pixels from 0 to 255. A bundle that was converted with"
                " --thermal also takes 16-bit frames, as NumPy arrays."
            )
        raise InputError(f"The frame holds {pixels.dtype} values. Pass uint8 pixels from 0 to 255, not normalised.")
    if len(shape) not in (2, 3):
        raise InputError(f"The frame's shape is {shape}. Pass (height, width, channels), or a list of such frames.")
    height, width = shape[:2]
    if not (height and width):
        raise InputError(f"The frame is empty: its shape is {shape}. Check the crop, or the camera's last read.")
    pixel_format = _FORMATS.get((color, shape[2] if len(shape) == 3 else 1))
    if pixel_format is None:
        raise _wrong_format(shape, color)
    if pixel_format == "nv12":
        if height % 3 or width % 2:
            raise InputError(f"The shape {shape} is not NV12. Pass (height * 3 / 2, width), with both sides even.")
        height = height // 3 * 2
    elif pixel_format == "yuyv" and width % 2:
        raise InputError(f"The shape {shape} is not YUYV. Pass (height, width, 2), with an even width.")
    if width > MAX_SIDE or height > MAX_SIDE:
        raise InputError(f"The frame is {width}x{height}, and the limit is {MAX_SIDE} a side. Cut it into tiles.")
    if pixel_format in _REVERSED and pixels.strides[2] == -1 and isinstance(pixels, np.ndarray):
        # `frame[..., ::-1]` is slow to copy, and the same memory read forwards is the other colour order.
        return Frame(pixels[..., ::-1], _REVERSED[pixel_format], width, height)
    return Frame(pixels, pixel_format, width, height)


def _wrong_format(shape: tuple[int, ...], color: str) -> InputError:
    channels = sorted(count for name, count in _FORMATS if name == color)
    if not channels:
        return InputError(f"color={color!r} is not known. Use bgr, rgb, bgrx, rgbx, gray, nv12 or yuyv.")
    return InputError(
        f"A frame of shape {shape} is not {color}. Pass (height, width, channels) with"
        f" {' or '.join(map(str, channels))} channels, or name its format with color=."
    )


def on_a_gpu(frame: Any) -> bool:
    if hasattr(frame, "__dlpack_device__"):
        return frame.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
    return hasattr(frame, "__cuda_array_interface__")


def host_array(frame: Any) -> NDArray[Any]:
    """A NumPy view of another library's array."""
    if hasattr(frame, "__dlpack__"):
        return np.from_dlpack(frame)
    if frame is None:
        raise InputError("The frame is None. Check that the image file or the camera was read.")
    raise InputError(f"A {type(frame).__name__} is not a frame. Pass a uint8 array, a PIL image or an image's path.")
