"""Reading H.264 and H.265 headers for what the decoders do not report: lost frames, and display orientation.

The system's Python may import this, so it uses only the standard library.
"""

import re
from collections.abc import Iterator

_UNITS = re.compile(rb"\x00\x00\x01(?=(.{2,32}))", re.DOTALL)  # the start of each NAL unit, with the fields read here
_SLICE, _IDR_SLICE, _SPS = 1, 5, 7  # types of NAL unit
_PLAIN_PROFILES = (66, 77, 88)  # baseline, main and extended, which state no chroma format
_DISPLAY_ORIENTATION = 47  # among the SEI messages
_H264_SEI, _H265_SEI = 6, 39


class FrameNumCheck:
    """Detects lost frames in bare H.264, where frame_num is 0 at an IDR frame and rises after each reference frame."""

    def __init__(self) -> None:
        self._width = 0  # of frame_num in bits, or 0 where gaps mean nothing
        self._last: int | None = None  # of the latest reference frame

    def detects_skip(self, packet: bytes) -> bool:
        """Return whether frame_num skips a value in this packet. Call it with every packet, in order."""
        skipped = False
        for match in _UNITS.finditer(packet):
            header, content = match[1][0], match[1][1:].replace(b"\0\0\3", b"\0\0")
            try:
                if header & 0x9F == _SPS:
                    self._width = _frame_num_width(_BitReader(content))
                elif header & 0x9F in (_SLICE, _IDR_SLICE) and self._width:
                    skipped |= self._skips(header, _BitReader(content))
            except ValueError:  # a broken header is left for the decoder to report
                self._last = None
        return skipped

    def _skips(self, header: int, bits: "_BitReader") -> bool:
        for _ in range(3):  # the first macroblock, the slice's type and its PPS
            bits.golomb()
        number, last = bits.read(self._width), self._last
        if header & 0x1F == _IDR_SLICE or (header & 0x60 and last is not None):
            self._last = number
        # The count may also be reset without an IDR frame, and then goes on with 1.
        return header & 0x1F == _SLICE and last is not None and number not in (last, (last + 1) % 2**self._width, 1)


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._digits, self._position = f"{int.from_bytes(content, 'big'):0{8 * len(content)}b}", 0

    def read(self, count: int) -> int:
        self._position += count
        return int(self._digits[self._position - count : self._position], 2)

    def golomb(self) -> int:
        """Read an unsigned Exp-Golomb code."""
        zeros = self._digits.index("1", self._position) - self._position
        return self.read(2 * zeros + 1) - 1


def _frame_num_width(sps: _BitReader) -> int:
    """Return the bits of frame_num, or 0 if the stream allows gaps or has rare fields that are not parsed here."""
    profile = sps.read(24) >> 16
    sps.golomb()  # its id
    if profile not in _PLAIN_PROFILES:
        separate_planes = sps.golomb() == 3 and sps.read(1)
        sps.golomb(), sps.golomb(), sps.read(1)  # the two bit depths, and lossless coding
        if separate_planes or sps.read(1):  # or scaling lists
            return 0
    width, order_type = sps.golomb() + 4, sps.golomb()
    if order_type == 1 or width > 16:
        return 0
    if order_type == 0:
        sps.golomb()
    sps.golomb()  # the number of reference frames
    return 0 if sps.read(1) else width


def read_orientation(frame: bytes, hevc: bool, delimited: bool) -> tuple[bool, bool, bool] | None:
    """Return a frame's display orientation as (transposed, mirrored, flipped), or None if it states none.

    `delimited` means that NAL units follow start codes, and not lengths.
    """
    for unit in frame.split(b"\0\0\1") if delimited else _length_prefixed_units(frame):
        if unit and (unit[0] >> 1 == _H265_SEI if hevc else unit[0] & 0x1F == _H264_SEI):
            for kind, payload in _sei_messages(unit[1 + hevc :].replace(b"\0\0\3", b"\0\0")):
                if kind == _DISPLAY_ORIENTATION and len(payload) >= 3:
                    return _parse_orientation(int.from_bytes(payload[:3], "big"))
    return None


def _parse_orientation(bits: int) -> tuple[bool, bool, bool]:
    """Parse a cancel bit, a mirror bit, a flip bit and a 16-bit anticlockwise rotation, which is applied last."""
    if bits >> 23:
        return False, False, False
    transposed, mirrored, flipped = False, bool(bits >> 22 & 1), bool(bits >> 21 & 1)
    for _ in range(round((bits >> 5 & 0xFFFF) / 0x4000)):
        transposed, mirrored, flipped = not transposed, flipped, not mirrored
    return transposed, mirrored, flipped


def _length_prefixed_units(frame: bytes) -> Iterator[bytes]:
    position = 0
    while size := int.from_bytes(frame[position : position + 4], "big"):
        yield frame[position + 4 : position + 4 + size]
        position += 4 + size


def _sei_messages(content: bytes) -> Iterator[tuple[int, bytes]]:
    while len(content) > 2:
        kind, content = _sei_number(content)
        size, content = _sei_number(content)
        yield kind, content[:size]
        content = content[size:]


def _sei_number(content: bytes) -> tuple[int, bytes]:
    """Return the sum of the bytes up to the first that is not 255, and the remaining bytes."""
    length = len(content) - len(content.lstrip(b"\xff")) + 1
    return sum(content[:length]), content[length:]
