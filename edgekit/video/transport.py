"""Finding lost packets in an MPEG transport stream, by the continuity counter that each of its PIDs has.

FFmpeg reads only the video's counter, which has four bits and so misses one loss in sixteen. It also takes the joint of
two recordings for a loss.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

SYNC = b"G"
_PACKET_SIZES = (188, 192, 204)
_BLOCK_PACKETS = 1 << 14
_VIDEO_START = b"\0\0\1\xe0"  # of a PES packet
_NULL_PID = 0x1FFF


class _Gap(NamedTuple):
    pid: int
    before: int  # the positions of that PID's packets on either side
    after: int
    inside_frame: bool


def find_grid(file: BinaryIO) -> tuple[int, int]:
    """Where the first packet starts, and the packets' size. A recording may start inside one."""
    head = file.read(16 * max(_PACKET_SIZES))
    grids = ((start, size) for size in _PACKET_SIZES for start in range(size))
    return max(grids, key=lambda grid: head[grid[0] :: grid[1]][:16].count(SYNC))


def find_loss(path: Path, video_pid: int, jumps: Sequence[tuple[int, int]]) -> int | None:
    """The byte near which packets are missing: inside a frame, or in one of the ranges over which the time jumps."""
    starts, ends = np.array(jumps, np.int64).reshape(-1, 2).T
    with path.open("rb") as file:
        for gap in _gaps(file):
            if (gap.pid == video_pid and gap.inside_frame) or ((starts < gap.after) & (ends > gap.before)).any():
                return gap.after
    return None


def find_next_video(path: Path, after: int) -> int | None:
    """The byte at which a video starts whose PID does not occur up to `after`."""
    seen: set[int] = set()
    with path.open("rb") as file:
        for places, packets in _blocks(file):
            starts = np.flatnonzero((packets[:, 0] == ord(SYNC)) & (packets[:, 1] & 0x40 > 0))
            pids, rows = np.unique(_pids(packets[starts]), return_index=True)
            for pid, row in zip(pids.tolist(), starts[rows], strict=True):
                if pid not in seen and places[row] > after and _VIDEO_START in packets[row].tobytes():
                    return int(places[row])
                seen.add(pid)
    return None


def _blocks(file: BinaryIO) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The packets' positions, and their bytes as rows."""
    position, size = find_grid(file)
    file.seek(position)
    while count := len(block := file.read(_BLOCK_PACKETS * size)) // size:
        yield position + size * np.arange(count), np.frombuffer(block, np.uint8, count * size).reshape(-1, size)
        position += len(block)


def _pids(packets: NDArray[Any]) -> NDArray[Any]:
    return (packets[:, 1].astype(np.int64) & 0x1F) << 8 | packets[:, 2]


def _gaps(file: BinaryIO) -> Iterator[_Gap]:
    """A counter may jump where the stream announces it, and start again where another recording was appended."""
    first: dict[int, int] = {}  # each PID's first counter
    last: dict[int, tuple[int, int]] = {}  # its latest counter, and where that is
    for positions, packets in _blocks(file):
        sync, high, _, control, field_length, flags = packets[:, :6].T.astype(np.int64)
        pids, unit_start = _pids(packets), high & 0x40 > 0
        announced = (control & 0x20 > 0) & (field_length > 0) & (flags & 0x80 > 0)
        has_payload = control & 0x10 > 0
        counted = (sync == ord(SYNC)) & (pids != _NULL_PID) & (has_payload | announced)
        for pid in np.unique(pids[counted]).tolist():
            rows = np.flatnonzero(counted & (pids == pid))
            counters, places = control[rows] & 0xF, positions[rows]
            counter, place = last.get(pid, (counters[0] - 1, 0))
            steps = np.diff(counters, prepend=counter) % 16
            restarted = unit_start[rows] & np.isin(counters, (0, first.setdefault(pid, counters[0])))
            # A step of 0 is a packet that was sent twice.
            for index in np.flatnonzero((steps != 1) & ~announced[rows] & ~restarted):
                inside_frame = steps[index] > 0 and not unit_start[rows[index]]
                yield _Gap(pid, places[index - 1] if index else place, int(places[index]), inside_frame)
            last[pid] = counters[-1], places[-1]
