"""Finding holes in a video file's container.

FFmpeg skips what it cannot parse without a word, and a jump in time may as well be a variable frame rate. But most
containers are a chain of elements that each state their length, and a hole breaks that chain.
"""

import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from edgekit.video.h264 import FrameNumbers
from edgekit.video.transport import SYNC, find_grid

_HEAD_BYTES = 32  # enough for any element's header
_BLOCK_BYTES = 1 << 20
_ZEROS = bytes(256)  # more than a recorder's own headers hold
_NOT_ZERO = re.compile(rb"[^\0]")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_REACH = 3  # frames by which a parser, or reordering, may move a gap's mark away from its jump in time
_MOST_OVERHEAD = 512  # bytes of a container's own between two packets
_ASF_SYNC, _ASF_PROPERTIES = b"\x82", bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_PS_PACK = b"\0\0\1\xba"
_MXF_KEY = b"\x06\x0e\x2b\x34"
_MATROSKA_CLUSTER = b"\x1f\x43\xb6\x75"
_MATROSKA_PARENTS = (b"\x18\x53\x80\x67", _MATROSKA_CLUSTER)  # a segment and a cluster


Step = Callable[[BinaryIO, bytes], int]
"""From an element's first bytes to the distance of the next element, or 0 if they start none."""


class _Layout(NamedTuple):
    intact_until: Callable[[BinaryIO], int]
    markers: tuple[bytes, ...] = ()  # one of them after a break tells a hole from a trailer that a camera added


def find_hole(path: Path, container: str) -> int | None:
    """The byte at which the first hole starts. `container` is FFmpeg's name for it. Padding at the end is no hole."""
    if not (layout := _LAYOUTS.get(container)):
        return None
    with path.open("rb") as file:
        position = layout.intact_until(file)
        for block in _blocks(file, position):
            if any(marker in block for marker in layout.markers) if layout.markers else block.strip(b"\0\xff"):
                return position
    return None


def shows_holes(container: str) -> bool:
    """Whether `find_hole` finds any hole between frames. In a bare stream it finds only zeros."""
    return container in _LAYOUTS and _LAYOUTS[container].intact_until is not _annex_b


def has_zeros(packet: Any) -> bool:
    """Whether it holds a run of zeros, which a failed disk or download leaves and compressed data seldom has."""
    return _ZEROS in bytes(packet)


class LostPackets:
    """A jump in time is a loss if data is missing there too. Either alone is a pause, or the joint of two files.

    Data is missing where FFmpeg marks a packet as corrupt or, in a container that `find_hole` cannot check, where it
    skipped bytes. A transport stream's `jumps` are compared with its counters afterwards. Bare H.264 has no
    times, but numbers its frames.
    """

    def __init__(self, container: str) -> None:
        self.jumps: list[tuple[int, int]] = []  # the bytes between which the time jumps
        self._counted, self._by_position, self._end = container == "mpegts", not shows_holes(container), 0
        self._numbers = FrameNumbers() if container == "h264" else None
        self._positions = deque([0], _REACH)
        self._time: int | None = None
        self._interval = 0
        self._since_gap = self._since_jump = _REACH + 1

    @property
    def last_position(self) -> int:
        """Of the video's latest packet, in a transport stream."""
        return self._positions[-1]

    def shown_by(self, packet: Any, video: bool) -> bool:
        """Call it with every stream's packets, in order."""
        if self._numbers:
            return self._numbers.skip_in(bytes(packet))
        if self._by_position and packet.pos is not None:
            if self._end and packet.pos - self._end > _MOST_OVERHEAD:
                self._since_gap = 0
            self._end = packet.pos + packet.size
        if not video:
            return False
        interval = 0 if packet.dts is None or self._time is None else packet.dts - self._time
        self._since_gap = 0 if packet.is_corrupt else self._since_gap + 1
        self._since_jump = 0 if 0 < 1.5 * self._interval < interval else self._since_jump + 1
        self._time, self._interval = packet.dts, interval
        if self._counted:
            self._positions.append(packet.pos or self._positions[-1])
            if not self._since_jump:
                self.jumps.append((self._positions[0], self._positions[-1]))
            return False
        return max(self._since_gap, self._since_jump) <= _REACH


def _blocks(file: BinaryIO, start: int) -> Iterator[bytes]:
    """They overlap, so that no marker is split."""
    while block := _read(file, start, _BLOCK_BYTES + len(_ZEROS)):
        yield block
        start += _BLOCK_BYTES


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size)


def _chain(step: Step, file: BinaryIO, first: bytes = b"") -> int:
    """It starts at `first`, if a camera may write a header of its own before that."""
    size, position = os.fstat(file.fileno()).st_size, max(0, file.read(_BLOCK_BYTES).find(first))
    while position + _HEAD_BYTES <= size:
        if not 0 < (distance := step(file, _read(file, position, _HEAD_BYTES))) <= size - position:
            return position
        position += distance
    return size


def _packets(file: BinaryIO, position: int, size: int, sync: bytes) -> int:
    """Packets of one size, which all start with the same byte."""
    while syncs := _read(file, position, max(1, _BLOCK_BYTES // size) * size)[::size]:
        if rest := syncs.lstrip(sync):
            return position + (len(syncs) - len(rest)) * size
        position += len(syncs) * size
    return position


def _transport_stream(file: BinaryIO) -> int:
    return _packets(file, *find_grid(file), SYNC)


def _asf(file: BinaryIO) -> int:
    """The header gives the packets' size and number. An index follows them."""
    head = file.read(_BLOCK_BYTES)
    properties, start = head.find(_ASF_PROPERTIES), int.from_bytes(head[16:24], "little") + 50
    count = int.from_bytes(head[properties + 56 : properties + 64], "little")
    size = int.from_bytes(head[properties + 92 : properties + 96], "little")
    whole = os.fstat(file.fileno()).st_size
    if not (count and size and head[start : start + 1] == _ASF_SYNC):  # a broadcast, or packets with no sync byte
        return whole
    end = _packets(file, start, size, _ASF_SYNC)
    return end if end < start + count * size else whole


def _annex_b(file: BinaryIO) -> int:
    """In bare H.264 and H.265, only a start code may follow a run of zeros."""
    first = max(0, file.read(_BLOCK_BYTES).find(b"\0\0\1"))
    for number, block in enumerate(_blocks(file, first)):
        position = 0
        while (start := block.find(_ZEROS, position)) >= 0 and (after := _NOT_ZERO.search(block, start)):
            if after[0] != b"\1":
                return first + number * _BLOCK_BYTES + start
            position = after.end()
    return os.fstat(file.fileno()).st_size


def _flv(file: BinaryIO, head: bytes) -> int:
    """A tag of sound, video or script data is followed by its own length."""
    if head.startswith(b"FLV"):
        return int.from_bytes(head[5:9], "big") + 4
    size = 11 + int.from_bytes(head[1:4], "big")
    repeated = _read(file, file.tell() - _HEAD_BYTES + size, 4)
    # Some writers count the length without the tag's header, or with these four bytes.
    stated = len(repeated) < 4 or int.from_bytes(repeated, "big") in (size, size - 11, size + 4, size - 1)
    return size + 4 if head[0] & 0x1F in (8, 9, 18) and stated else 0


def _matroska(_: BinaryIO, head: bytes) -> int:
    """An id and a length, each as long as its first byte's leading zeros say."""
    id_bytes = 9 - head[0].bit_length()
    length_bytes = 9 - head[id_bytes].bit_length()
    if id_bytes > 4 or length_bytes > 8:
        return 0
    header = id_bytes + length_bytes
    if head.startswith(_MATROSKA_PARENTS):
        return header
    # Ids of four bytes are the file's main parts. The others are what a cluster may hold.
    if not (id_bytes == 4 or head[0] in b"\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec" or head.startswith(b"\x58\x54")):
        return 0
    return header + int.from_bytes(head[id_bytes:header], "big") - (1 << 7 * length_bytes)


def _mp4(file: BinaryIO, head: bytes) -> int:
    size = int.from_bytes(head[:4], "big")
    size = int.from_bytes(head[8:16], "big") if size == 1 else size
    if size == 0 and head[4:8] == b"mdat":  # it runs to the file's end
        return os.fstat(file.fileno()).st_size - file.tell() + _HEAD_BYTES
    return size if size >= 8 and _is_name(head[4:8]) else 0


def _avi(_: BinaryIO, head: bytes) -> int:
    if head.startswith(b"RIFF") or (head.startswith(b"LIST") and head[8:12] in (b"movi", b"rec ")):
        return 12
    size = int.from_bytes(head[4:8], "little")
    return 8 + size + size % 2 if _is_name(head[:4]) else 0


def _ogg(file: BinaryIO, head: bytes) -> int:
    """A page holds many frames and a CRC, which is zlib's with the bits in the other order."""
    start = file.tell() - _HEAD_BYTES
    segments = _read(file, start + 27, head[26])
    page = head[:22] + bytes(4) + head[26:27] + segments + file.read(sum(segments))
    crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    intact = crc.to_bytes(4, "big").translate(_REVERSED_BITS) == head[22:26]
    return len(page) if head.startswith(b"OggS") and intact else 0


def _program_stream(_: BinaryIO, head: bytes) -> int:
    if head.startswith(_PS_PACK):
        return 14 + (head[13] & 7) if head[4] >> 6 == 1 else 12  # MPEG-2, or MPEG-1
    if head.startswith(b"\0\0\1") and head[3] >= 0xB9:
        return 4 if head[3] == 0xB9 else 6 + int.from_bytes(head[4:6], "big")
    # A video CD has 20 zeros between packs.
    return 20 if head.startswith(bytes(20) + _PS_PACK) else 0


def _mxf(_: BinaryIO, head: bytes) -> int:
    if not head.startswith(_MXF_KEY):
        return 0
    extra = head[16] - 0x80
    return 17 + (extra + int.from_bytes(head[17 : 17 + extra], "big") if extra > 0 else head[16])


def _is_name(code: bytes) -> bool:
    return code.replace(b" ", b"").replace(b"_", b"").isalnum()


_LAYOUTS = {
    "mpegts": _Layout(_transport_stream),
    "h264": _Layout(_annex_b),
    "hevc": _Layout(_annex_b),
    "asf": _Layout(_asf),
    "flv": _Layout(partial(_chain, _flv)),
    "live_flv": _Layout(partial(_chain, _flv)),
    "matroska,webm": _Layout(partial(_chain, _matroska)),
    # The marker is a fragment's header. A file without fragments has an index, which lists every frame.
    "mov,mp4,m4a,3gp,3g2,mj2": _Layout(partial(_chain, _mp4), (b"\0\0\0\x10mfhd",)),
    "avi": _Layout(partial(_chain, _avi), (b"idx1", b"00dc", b"01dc", b"00db")),
    "ogg": _Layout(partial(_chain, _ogg), (b"OggS",)),
    "mpeg": _Layout(partial(_chain, _program_stream, first=_PS_PACK), (_PS_PACK,)),
    "mxf": _Layout(partial(_chain, _mxf, first=_MXF_KEY), (_MXF_KEY,)),
}
