"""Finding lost frames in a bare H.264 stream by their frame_num. FFmpeg makes up for them without a word."""

import re

_UNITS = re.compile(rb"\x00\x00\x01(?=(.{2,32}))", re.DOTALL)  # the start of each NAL unit, with the fields read here
_SLICE, _IDR_SLICE, _SPS = 1, 5, 7
_PLAIN_PROFILES = (66, 77, 88)  # baseline, main and extended, which state no chroma format


class FrameNumbers:
    """frame_num is 0 at an IDR frame, and goes up by one after each reference frame."""

    def __init__(self) -> None:
        self._width = 0  # of frame_num in bits, or 0 where gaps mean nothing
        self._last: int | None = None  # of the latest reference frame

    def skip_in(self, packet: bytes) -> bool:
        """Call it with every packet, in order."""
        skipped = False
        for match in _UNITS.finditer(packet):
            header, content = match[1][0], match[1][1:].replace(b"\0\0\3", b"\0\0")
            try:
                if header & 0x9F == _SPS:
                    self._width = _frame_num_width(_Bits(content))
                elif header & 0x9F in (_SLICE, _IDR_SLICE) and self._width:
                    skipped |= self._skips(header, _Bits(content))
            except ValueError:  # it is for the decoder to judge a broken header
                self._last = None
        return skipped

    def _skips(self, header: int, bits: "_Bits") -> bool:
        for _ in range(3):  # the first macroblock, the slice's type and its PPS
            bits.golomb()
        number, last = bits.read(self._width), self._last
        if header & 0x1F == _IDR_SLICE or (header & 0x60 and last is not None):
            self._last = number
        # The count may also be reset without an IDR frame, and then goes on with 1.
        return header & 0x1F == _SLICE and last is not None and number not in (last, (last + 1) % 2**self._width, 1)


class _Bits:
    def __init__(self, content: bytes) -> None:
        self._digits, self._position = f"{int.from_bytes(content, 'big'):0{8 * len(content)}b}", 0

    def read(self, count: int) -> int:
        self._position += count
        return int(self._digits[self._position - count : self._position], 2)

    def golomb(self) -> int:
        """An unsigned Exp-Golomb code."""
        zeros = self._digits.index("1", self._position) - self._position
        return self.read(2 * zeros + 1) - 1


def _frame_num_width(sps: _Bits) -> int:
    """0 if the stream allows gaps, or has a rare feature whose fields are not read here."""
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
