"""One run of `edgekit bench`, as it is saved, and the figures that two runs are compared by."""

import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import msgspec

from edgekit.backends.onnx_runtime import usable_cores
from edgekit.benchmark.latency import Latency
from edgekit.device import find_gpu
from edgekit.device.jetson import ROOT, find_jetson, read_match
from edgekit.errors import InputError
from edgekit.media.files import read_text


@dataclass(frozen=True)
class Report(Latency):
    model: str
    device: str
    precision: str  # of the graph that ran
    frame: str
    source: str
    conf: float
    memory_mb: float | None
    machine: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "Report":
        try:
            return msgspec.json.decode(read_text(path), type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path} is not a saved run: {error}. Save one with `edgekit bench --json`.") from None

    def figures(self) -> dict[str, float]:
        """By the name that a table shows."""
        figures = {"Tight loop, p50 (ms)": self.tight_loop.p50_ms, "Tight loop, p99 (ms)": self.tight_loop.p99_ms}
        figures |= {f"  {stage}, p50 (ms)": spread.p50_ms for stage, spread in self.stages.items()}
        figures["Overlapped (frames/s)"] = self.overlapped_fps
        if camera := self.camera:
            pace = f"At {camera.fps:g} fps"
            figures |= {
                f"{pace}, p50 (ms)": camera.latency.p50_ms,
                f"{pace}, p99 (ms)": camera.latency.p99_ms,
                f"{pace}, late of {camera.frames}": camera.late,
                f"{pace}, dropped of {camera.frames}": camera.dropped,
            }
        if self.capacity:
            figures[f"Cameras within {self.capacity.deadline_ms:.3g} ms"] = self.capacity.cameras
        if self.power and self.power.watts:
            figures |= {"Module power (W)": self.power.watts, "Frames a joule": self.overlapped_fps / self.power.watts}
        if self.power and self.power.celsius:
            figures["Hottest zone (C)"] = self.power.celsius
        if self.detections_per_frame is not None:
            figures["Detections a frame"] = self.detections_per_frame
        return figures if self.memory_mb is None else figures | {"Process memory (MB)": self.memory_mb}

    def settings(self) -> dict[str, str]:
        """All that is not a figure."""
        own = ("model", "device", "precision", "frame", "source", "conf")
        throttling = {"throttled_by": ", ".join(self.power.throttled_by) or "nothing"} if self.power else {}
        return {key: str(getattr(self, key)) for key in own} | self.machine | throttling


_PACKAGES = re.compile(r"edgekit|numpy|(onnxruntime|cupy)[\w-]*|tensorrt([_-]rtx)?")


def conditions(device: str, root: Path = ROOT) -> dict[str, str]:
    """Hardware and versions and, on a Jetson, the power mode and the range that the GPU's clock may take."""
    versions = {f"{one.name} {one.version}" for one in metadata.distributions() if _PACKAGES.fullmatch(one.name or "")}
    processor = read_match(root / "proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    found = {"cpu": f"{processor}, {usable_cores()} cores", "gpu": None if device == "cpu" else str(find_gpu())}
    if jetson := find_jetson(root):
        found |= {"board": jetson.module, "power_mode": jetson.power_mode, "gpu_clock": jetson.gpu_clock}
    return {key: value for key, value in found.items() if value} | {"packages": ", ".join(sorted(versions))}


def resident_megabytes() -> float | None:
    """The memory that this process holds now. Only Linux tells."""
    kilobytes = read_match(Path("/proc/self/status"), r"VmRSS:\s*(\d+) kB")
    return int(kilobytes) * 1024 / 1e6 if kilobytes else None
