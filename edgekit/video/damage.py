"""Finding missing data in a video file, which FFmpeg skips silently.

A jump in time proves nothing, since the frame rate may vary. But most containers are a chain of elements that each
state their length, and a hole breaks that chain. An MPEG transport stream also has a continuity counter for each PID.
FFmpeg reads only the video's, whose four bits miss one loss in sixteen, and takes joined recordings for a loss.
"""

import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError
from edgekit.video.bitstream import FrameNumCheck

_HEAD_BYTES = 32  # enough for any element's header
_BLOCK_BYTES = 1 << 20
_ZEROS = bytes(256)  # more than a recorder's own headers hold
_NOT_ZERO = re.compile(rb"[^\0]")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_GAP_TOLERANCE = 3  # frames that parsing or reordering may put between missing data and its jump in time
_MAX_OVERHEAD = 512  # bytes that a container may put between two packets
_ASF_SYNC, _ASF_PROPERTIES = b"\x82", bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_PS_PACK = b"\0\0\1\xba"
_MXF_KEY = b"\x06\x0e\x2b\x34"
_MATROSKA_CLUSTER = b"\x1f\x43\xb6\x75"
_MATROSKA_PARENTS = (b"\x18\x53\x80\x67", _MATROSKA_CLUSTER)  # a segment and a cluster
_TS_SYNC = b"G"
_TS_PACKET_SIZES = (188, 192, 204)
_BLOCK_PACKETS = 1 << 14
_VIDEO_START = b"\0\0\1\xe0"  # of a PES packet
_NULL_PID = 0x1FFF

_ElementSize = Callable[[BinaryIO, bytes], int]
"""Takes an element's first bytes, and returns the distance to the next element, or 0 if they start no element."""


class _ContainerCheck(NamedTuple):
    intact_until: Callable[[BinaryIO], int]
    markers: tuple[bytes, ...] = ()  # if given, a break is a hole only if one follows it; cameras add trailers


class _CounterGap(NamedTuple):
    pid: int
    before: int  # the positions of that PID's packets on either side
    after: int
    inside_frame: bool


def has_zeros(packet: Any) -> bool:
    """Return whether a packet holds a run of zeros, as a failed disk or download leaves in compressed data."""
    return _ZEROS in bytes(packet)


class DamageCheck:
    """Checks one file: its packets while they are read, and its container afterwards.

    A jump in time is a loss only where data is missing too; either alone is a pause, or the joint of two files. Data is
    missing where FFmpeg marks a packet as corrupt or skips bytes, or where a transport stream's counters jump. Bare
    H.264 has no times, so its frame numbers are checked.
    """

    def __init__(self, path: Path, container: str) -> None:
        self._path, self._container = path, container
        # In a bare stream, or in a container that has no check, a hole between frames can go unseen.
        self.finds_all_holes = container in _CHECKS and _CHECKS[container].intact_until is not _annex_b
        self._jumps: list[tuple[int, int]] = []  # the bytes between which the time jumps
        self._numbers = FrameNumCheck() if container == "h264" else None
        self._positions = deque([0], _GAP_TOLERANCE)  # of the latest video packets in a transport stream
        self._time: int | None = None
        self._interval = self._end = 0
        self._since_gap = self._since_jump = _GAP_TOLERANCE + 1

    def detects_loss(self, packet: Any, video: bool) -> bool:
        """Return whether this packet reveals a loss. Call it with every stream's packets, in order."""
        if self._numbers:
            return self._numbers.detects_skip(bytes(packet))
        if not self.finds_all_holes and packet.pos is not None:
            if self._end and packet.pos - self._end > _MAX_OVERHEAD:
                self._since_gap = 0
            self._end = packet.pos + packet.size
        if not video:
            return False
        interval = 0 if packet.dts is None or self._time is None else packet.dts - self._time
        self._since_gap = 0 if packet.is_corrupt else self._since_gap + 1
        self._since_jump = 0 if 0 < 1.5 * self._interval < interval else self._since_jump + 1
        self._time, self._interval = packet.dts, interval
        if self._container == "mpegts":
            self._positions.append(packet.pos or self._positions[-1])
            if not self._since_jump:
                self._jumps.append((self._positions[0], self._positions[-1]))
            return False
        return max(self._since_gap, self._since_jump) <= _GAP_TOLERANCE

    def find_damaged_byte(self, video_pid: int) -> int | None:
        """Return the byte near which data is missing, if any is. Call it after the last packet."""
        if check := _CHECKS.get(self._container):
            with self._path.open("rb") as file:
                position = check.intact_until(file)
                for block in _blocks(file, position):  # padding after the break is no hole
                    if any(marker in block for marker in check.markers) if check.markers else block.strip(b"\0\xff"):
                        return position
        if self._container != "mpegts":
            return None
        if start := _find_next_video(self._path, self._positions[-1]):
            raise InputError(
                f"{self._path} goes on at byte {start:,} with another video stream, which was not read."
                " Pass the recordings that it was joined from."
            )
        return _find_lost_packets(self._path, video_pid, self._jumps)


def _blocks(file: BinaryIO, start: int) -> Iterator[bytes]:
    """Yield the file in blocks that overlap, so that no marker is split."""
    while block := _read(file, start, _BLOCK_BYTES + len(_ZEROS)):
        yield block
        start += _BLOCK_BYTES


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size)


def _follow_chain(element_size: _ElementSize, file: BinaryIO, first: bytes = b"") -> int:
    """Return where the chain of elements breaks. It starts at `first`, if a camera may put its own header before."""
    size, position = os.fstat(file.fileno()).st_size, max(0, file.read(_BLOCK_BYTES).find(first))
    while position + _HEAD_BYTES <= size:
        if not 0 < (distance := element_size(file, _read(file, position, _HEAD_BYTES))) <= size - position:
            return position
        position += distance
    return size


def _follow_packets(file: BinaryIO, position: int, size: int, sync: bytes) -> int:
    """Return where packets of a fixed size stop starting with the sync byte."""
    while syncs := _read(file, position, max(1, _BLOCK_BYTES // size) * size)[::size]:
        if rest := syncs.lstrip(sync):
            return position + (len(syncs) - len(rest)) * size
        position += len(syncs) * size
    return position


def _transport_stream(file: BinaryIO) -> int:
    return _follow_packets(file, *_find_packet_grid(file), _TS_SYNC)


def _asf(file: BinaryIO) -> int:
    """Check the packets, whose size and number the header gives. An index follows them."""
    head = file.read(_BLOCK_BYTES)
    properties, start = head.find(_ASF_PROPERTIES), int.from_bytes(head[16:24], "little") + 50
    count = int.from_bytes(head[properties + 56 : properties + 64], "little")
    size = int.from_bytes(head[properties + 92 : properties + 96], "little")
    whole = os.fstat(file.fileno()).st_size
    if not (count and size and head[start : start + 1] == _ASF_SYNC):  # a broadcast, or packets with no sync byte
        return whole
    end = _follow_packets(file, start, size, _ASF_SYNC)
    return end if end < start + count * size else whole


def _annex_b(file: BinaryIO) -> int:
    """Check bare H.264 or H.265, in which only a start code may follow a run of zeros."""
    first = max(0, file.read(_BLOCK_BYTES).find(b"\0\0\1"))
    for number, block in enumerate(_blocks(file, first)):
        position = 0
        while (start := block.find(_ZEROS, position)) >= 0 and (after := _NOT_ZERO.search(block, start)):
            if after[0] != b"\1":
                return first + number * _BLOCK_BYTES + start
            position = after.end()
    return os.fstat(file.fileno()).st_size


def _flv(file: BinaryIO, head: bytes) -> int:
    """Measure a tag of sound, video or script data, which is followed by its own length."""
    if head.startswith(b"FLV"):
        return int.from_bytes(head[5:9], "big") + 4
    size = 11 + int.from_bytes(head[1:4], "big")
    repeated = _read(file, file.tell() - _HEAD_BYTES + size, 4)
    # Some writers count the length without the tag's header, or with these four bytes.
    stated = len(repeated) < 4 or int.from_bytes(repeated, "big") in (size, size - 11, size + 4, size - 1)
    return size + 4 if head[0] & 0x1F in (8, 9, 18) and stated else 0


def _matroska(_: BinaryIO, head: bytes) -> int:
    """Measure an element, whose id and length each take as many bytes as their leading zeros say."""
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
    return size if size >= 8 and _is_fourcc(head[4:8]) else 0


def _avi(_: BinaryIO, head: bytes) -> int:
    if head.startswith(b"RIFF") or (head.startswith(b"LIST") and head[8:12] in (b"movi", b"rec ")):
        return 12
    size = int.from_bytes(head[4:8], "little")
    return 8 + size + size % 2 if _is_fourcc(head[:4]) else 0


def _ogg(file: BinaryIO, head: bytes) -> int:
    """Measure a page and check its CRC, which is zlib's with the bits in reverse order."""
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


def _is_fourcc(code: bytes) -> bool:
    return code.replace(b" ", b"").replace(b"_", b"").isalnum()


def _find_packet_grid(file: BinaryIO) -> tuple[int, int]:
    """Return a transport stream's first packet position and its packet size. A recording may start mid-packet."""
    head = file.read(16 * max(_TS_PACKET_SIZES))
    grids = ((start, size) for size in _TS_PACKET_SIZES for start in range(size))
    return max(grids, key=lambda grid: head[grid[0] :: grid[1]][:16].count(_TS_SYNC))


def _find_lost_packets(path: Path, video_pid: int, jumps: Sequence[tuple[int, int]]) -> int | None:
    """Return the byte near which a transport stream lacks packets, inside a frame or where the time jumps."""
    starts, ends = np.array(jumps, np.int64).reshape(-1, 2).T
    for gap in _counter_gaps(path):
        if (gap.pid == video_pid and gap.inside_frame) or ((starts < gap.after) & (ends > gap.before)).any():
            return gap.after
    return None


def _find_next_video(path: Path, after: int) -> int | None:
    """Return the byte at which a transport stream starts a video whose PID does not occur up to `after`."""
    seen: set[int] = set()
    for offsets, packets in _packet_blocks(path):
        starts = np.flatnonzero((packets[:, 0] == ord(_TS_SYNC)) & (packets[:, 1] & 0x40 > 0))
        pids, rows = np.unique(_pids(packets[starts]), return_index=True)
        for pid, row in zip(pids.tolist(), starts[rows], strict=True):
            if pid not in seen and offsets[row] > after and _VIDEO_START in packets[row].tobytes():
                return int(offsets[row])
            seen.add(pid)
    return None


def _packet_blocks(path: Path) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield a transport stream in blocks: the packets' positions, and their bytes as rows."""
    with path.open("rb") as file:
        position, size = _find_packet_grid(file)
        file.seek(position)
        while count := len(block := file.read(_BLOCK_PACKETS * size)) // size:
            yield position + size * np.arange(count), np.frombuffer(block, np.uint8, count * size).reshape(-1, size)
            position += len(block)


def _pids(packets: NDArray[Any]) -> NDArray[Any]:
    return (packets[:, 1].astype(np.int64) & 0x1F) << 8 | packets[:, 2]


def _counter_gaps(path: Path) -> Iterator[_CounterGap]:
    """Yield the jumps of the continuity counters, except announced ones and restarts where a recording was appended."""
    first: dict[int, int] = {}  # each PID's first counter
    last: dict[int, tuple[int, int]] = {}  # its latest counter, and where that is
    for positions, packets in _packet_blocks(path):
        sync, high, _, control, field_length, flags = packets[:, :6].T.astype(np.int64)
        pids, unit_start = _pids(packets), high & 0x40 > 0
        announced = (control & 0x20 > 0) & (field_length > 0) & (flags & 0x80 > 0)
        has_payload = control & 0x10 > 0
        counted = (sync == ord(_TS_SYNC)) & (pids != _NULL_PID) & (has_payload | announced)
        for pid in np.unique(pids[counted]).tolist():
            rows = np.flatnonzero(counted & (pids == pid))
            counters, offsets = control[rows] & 0xF, positions[rows]
            counter, offset = last.get(pid, (counters[0] - 1, 0))
            steps = np.diff(counters, prepend=counter) % 16
            restarted = unit_start[rows] & np.isin(counters, (0, first.setdefault(pid, counters[0])))
            # A step of 0 is a packet that was sent twice.
            for index in np.flatnonzero((steps != 1) & ~announced[rows] & ~restarted):
                inside_frame = steps[index] > 0 and not unit_start[rows[index]]
                yield _CounterGap(pid, offsets[index - 1] if index else offset, int(offsets[index]), inside_frame)
            last[pid] = counters[-1], offsets[-1]


_CHECKS = {
    "mpegts": _ContainerCheck(_transport_stream),
    "h264": _ContainerCheck(_annex_b),
    "hevc": _ContainerCheck(_annex_b),
    "asf": _ContainerCheck(_asf),
    "flv": _ContainerCheck(partial(_follow_chain, _flv)),
    "live_flv": _ContainerCheck(partial(_follow_chain, _flv)),
    "matroska,webm": _ContainerCheck(partial(_follow_chain, _matroska)),
    # The marker is a fragment's header. A file without fragments has an index, which lists every frame.
    "mov,mp4,m4a,3gp,3g2,mj2": _ContainerCheck(partial(_follow_chain, _mp4), (b"\0\0\0\x10mfhd",)),
    "avi": _ContainerCheck(partial(_follow_chain, _avi), (b"idx1", b"00dc", b"01dc", b"00db")),
    "ogg": _ContainerCheck(partial(_follow_chain, _ogg), (b"OggS",)),
    "mpeg": _ContainerCheck(partial(_follow_chain, _program_stream, first=_PS_PACK), (_PS_PACK,)),
    "mxf": _ContainerCheck(partial(_follow_chain, _mxf, first=_MXF_KEY), (_MXF_KEY,)),
}
