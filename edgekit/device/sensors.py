"""A Jetson's power, temperature and throttling while some work runs. Sensors are only ever read."""

import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from edgekit.device.jetson import ROOT, read, read_match

Result = TypeVar("Result")

# Orin NX and Nano measure their input. On AGX Orin these rails add up to it, and the others are parts of them.
_TOTAL_RAILS = ({"VDD_IN"}, {"VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"})
_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class Power:
    """What the sensors showed over one run."""

    watts: float | None  # the whole module's mean
    celsius: float | None  # the hottest zone's peak
    throttled_by: tuple[str, ...]


def while_sensing(work: Callable[[], Result], root: Path = ROOT) -> tuple[Result, Power | None]:
    """Call `work` while sampling the sensors. Return its result, and their summary or None if there are no rails."""
    if read_watts(root) is None:
        return work(), None
    powers, temperatures, causes = [], [], set()
    finished, trips = threading.Event(), _over_current_trips(root)

    def sample() -> None:
        while True:
            powers.append(read_watts(root))
            temperatures.append(_hottest_celsius(root))
            causes.update(_throttling_devices(root))
            if finished.wait(_INTERVAL_SECONDS):
                return

    with ThreadPoolExecutor(1, "edgekit-sensors") as pool:
        sampling = pool.submit(sample)
        try:
            result = work()
        finally:
            finished.set()
    sampling.result()  # had it stopped early, its samples would not cover the whole run
    if any(count > trips.get(path, count) for path, count in _over_current_trips(root).items()):
        causes.add("over-current")
    read_powers = [value for value in powers if value is not None]
    hottest = max((value for value in temperatures if value is not None), default=None)
    return result, Power(statistics.fmean(read_powers) if read_powers else None, hottest, tuple(sorted(causes)))


def read_watts(root: Path = ROOT) -> float | None:
    """Return the whole module's power now, or None if its power rails cannot be read."""
    rails = {}
    for label in root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"):
        files = (label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr"))
        millivolts, milliamperes = map(_read_number, files)
        if millivolts is not None and milliamperes is not None:
            rails[read(label).strip()] = millivolts * milliamperes / 1e6
    return next((sum(rails[name] for name in sorted(total)) for total in _TOTAL_RAILS if total <= rails.keys()), None)


def _hottest_celsius(root: Path) -> float | None:
    values = (_read_number(path) for path in root.glob("sys/class/thermal/thermal_zone*/temp"))
    return max((value / 1000 for value in values if value is not None and value > -100_000), default=None)


def _throttling_devices(root: Path) -> list[str]:
    """List the cooling devices that hold a clock down now. Fans and alerts do not count."""
    active = (one for one in root.glob("sys/class/thermal/cooling_device*") if _read_number(one / "cur_state"))
    return [kind for one in active if "freq" in (kind := read(one / "type").strip())]


def _over_current_trips(root: Path) -> dict[Path, int]:
    counters = root.glob("sys/class/hwmon/hwmon*/oc[123]_event_cnt")
    return {path: count for path in counters if (count := _read_number(path)) is not None}


def _read_number(path: Path) -> int | None:
    digits = read_match(path, r"(-?\d+)")
    return None if digits is None else int(digits)
