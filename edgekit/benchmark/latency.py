"""How long a Detector takes from a frame to its boxes: in a tight loop, and at a camera's pace."""

import bisect
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.device.sensors import Power, while_sensing
from edgekit.progress import Progress, silent, tracked
from edgekit.runtime.detector import Detector
from edgekit.runtime.streaming import detect_each

_WARM_UP_RUNS = 5
_MOST_CAMERAS = 256


@dataclass(frozen=True)
class Spread:
    p50_ms: float
    p99_ms: float
    max_ms: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Spread":
        return cls(*(np.percentile(seconds, (50, 99, 100)) * 1e3).tolist())


@dataclass(frozen=True)
class Paced:
    """Latency counts from the moment when a frame was due, so it includes any wait for the frame before."""

    fps: float
    frames: int
    late: int  # its result came after the next frame was due
    dropped: int  # a newer frame was there before its turn came
    latency: Spread


@dataclass(frozen=True)
class Capacity:
    """How many cameras get every result in time when all their frames arrive at once. Decoding is not counted."""

    cameras: int
    deadline_ms: float


@dataclass(frozen=True)
class Latency:
    runs: int
    detections_per_frame: float | None  # None: it is no detector
    tight_loop: Spread
    stages: dict[str, Spread]
    overlapped_fps: float  # through `submit`, in full batches
    camera: Paced | None
    capacity: Capacity | None
    power: Power | None  # while frames overlap; only a Jetson has the sensors


def measure(
    detector: Detector,
    frames: Sequence[Any],
    runs: int,
    fps: float,
    seconds: float,
    progress: Progress = silent,
    deadline_ms: float | None = None,
) -> Latency:
    """The frames are taken in turn. With no `fps`, the run at a camera's pace is left out."""
    upcoming = itertools.cycle(frames)
    for _ in range(_WARM_UP_RUNS):
        detector(next(upcoming))
    counts = [len(detector(frame)) for frame in frames] if detector.bundle.manifest.spec.task == "detect" else []

    progress("Timing a tight loop", 0, 0)
    tight = [_seconds_of(detector, next(upcoming)) for _ in range(runs)]

    stages: dict[str, list[float]] = {}
    for frame in tracked(frames, "Timing each stage", progress):
        for stage, times in detector.stage_times(frame, "bgr", -(-runs // len(frames))).items():
            stages.setdefault(stage, []).extend(times)

    progress("Timing overlapped frames", 0, 0)
    batch = detector.bundle.manifest.spec.batch
    count = -(-runs // batch) * batch

    def overlapped_fps() -> float:
        """For long enough that the power sensors, which average, catch up."""
        done, start = 0, time.perf_counter()
        while not done or time.perf_counter() - start < seconds:
            done += sum(1 for _ in detect_each(detector, range(count), lambda _: next(upcoming)))
        return done / (time.perf_counter() - start)

    overlapped, power = while_sensing(overlapped_fps)

    camera = capacity = None
    if fps:
        progress(f"Timing at {fps:g} frames a second", 0, 0)
        camera = at_camera_pace(lambda: detector(next(upcoming)), fps, max(1, round(fps * seconds)))
        progress("Counting cameras", 0, 0)
        deadline_ms = deadline_ms or 1000 / fps
        # All must be done by the deadline, and before the next frames come.
        budget = min(deadline_ms / 1000, 1 / fps)
        carried = most_cameras(lambda cameras: _seconds_of(detector, list(itertools.islice(upcoming, cameras))), budget)
        capacity = Capacity(carried, deadline_ms)
    spreads = {stage: Spread.of(times) for stage, times in stages.items()}
    detections = sum(counts) / len(counts) if counts else None
    return Latency(runs, detections, Spread.of(tight), spreads, overlapped, camera, capacity, power)


def at_camera_pace(
    work: Callable[[], object],
    fps: float,
    frames: int,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Paced:
    """Frames fall due on a fixed schedule, whatever `work` does, and only the newest one waits."""
    latencies, start, number = [], clock(), 0
    while number < frames:
        due = start + number / fps
        sleep(max(0.0, due - clock()))
        work()
        latencies.append(clock() - due)
        number = max(number + 1, int((clock() - start) * fps))
    late = sum(latency > 1 / fps for latency in latencies)
    return Paced(fps, frames, late, frames - len(latencies), Spread.of(latencies))


def most_cameras(seconds_for: Callable[[int], float], budget: float) -> int:
    """The largest count whose frames fit the budget in all but one of 20 rounds."""

    def too_many(cameras: int) -> bool:
        late = (1 for _ in range(20) if seconds_for(cameras) > budget)
        return sum(itertools.islice(late, 2)) == 2

    bound = 1
    while bound <= _MOST_CAMERAS and not too_many(bound):
        bound *= 2
    return bisect.bisect_left(range(bound), True, lo=bound // 2 + 1, key=too_many) - 1 if bound > 1 else 0


def _seconds_of(work: Callable[[Any], object], argument: Any) -> float:
    start = time.perf_counter()
    work(argument)
    return time.perf_counter() - start
