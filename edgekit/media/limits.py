"""The limits on an image's size."""

from edgekit.errors import InputError

MAX_PIXELS = 80_000_000
MAX_SIDE = 32768


def check_size(name: object, width: int, height: int) -> None:
    """Raise InputError if an image of this size is over the limits."""
    if width * height > MAX_PIXELS:
        raise too_many_pixels(name)
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}, and the limit is {MAX_SIDE} a side. Cut it into tiles.")


def too_many_pixels(name: object) -> InputError:
    """Return the error for an image with more than MAX_PIXELS."""
    return InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles.")
