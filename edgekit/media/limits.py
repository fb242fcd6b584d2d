"""How large a picture may be."""

from edgekit.errors import InputError

MAX_PIXELS = 80_000_000
MAX_SIDE = 32768


def check_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_many_pixels(name)
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}, and the limit is {MAX_SIDE} a side. Cut it into tiles.")


def too_many_pixels(name: object) -> InputError:
    return InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles.")
