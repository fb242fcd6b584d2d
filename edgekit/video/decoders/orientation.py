"""The display orientation message of H.264 and H.265, which GStreamer does not pass on."""

from collections.abc import Iterator

_DISPLAY_ORIENTATION = 47  # among the SEI messages
_H264_SEI, _H265_SEI = 6, 39


def orientation_in(frame: bytes, hevc: bool, delimited: bool) -> tuple[bool, bool, bool] | None:
    """Transposed, mirrored and flipped, as in a Geometry. `delimited`: NAL units have start codes, and not lengths."""
    for unit in frame.split(b"\0\0\1") if delimited else _counted(frame):
        if unit and (unit[0] >> 1 == _H265_SEI if hevc else unit[0] & 0x1F == _H264_SEI):
            for kind, payload in _messages(unit[1 + hevc :].replace(b"\0\0\3", b"\0\0")):
                if kind == _DISPLAY_ORIENTATION and len(payload) >= 3:
                    return _orientation(int.from_bytes(payload[:3], "big"))
    return None


def _orientation(bits: int) -> tuple[bool, bool, bool]:
    """A bit that cancels, two that mirror and flip, and then 16 of an anticlockwise turn, which comes after those."""
    if bits >> 23:
        return False, False, False
    transposed, mirrored, flipped = False, bool(bits >> 22 & 1), bool(bits >> 21 & 1)
    for _ in range(round((bits >> 5 & 0xFFFF) / 0x4000)):
        transposed, mirrored, flipped = not transposed, flipped, not mirrored
    return transposed, mirrored, flipped


def _counted(frame: bytes) -> Iterator[bytes]:
    position = 0
    while size := int.from_bytes(frame[position : position + 4], "big"):
        yield frame[position + 4 : position + 4 + size]
        position += 4 + size


def _messages(content: bytes) -> Iterator[tuple[int, bytes]]:
    while len(content) > 2:
        kind, content = _number(content)
        size, content = _number(content)
        yield kind, content[:size]
        content = content[size:]


def _number(content: bytes) -> tuple[int, bytes]:
    """The sum of the bytes up to the first that is not 255, and the rest."""
    length = len(content) - len(content.lstrip(b"\xff")) + 1
    return sum(content[:length]), content[length:]
