"""Recognising a Jetson, its JetPack and its power modes from system files, which are only ever read."""

import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")

# By L4T release; the first match counts.
_JETPACKS = {
    "32.": "4",
    "34.": "5.0",
    "35.1": "5.0",
    "35.": "5.1",
    **dict.fromkeys(("36.0", "36.2", "36.3"), "6.0"),
    **dict.fromkeys(("36.4.0", "36.4.1", "36.4.2"), "6.1"),
    "36.": "6.2",
    "38.": "7.0 or 7.1",
    "39.2": "7.2",
}


@dataclass(frozen=True)
class PowerMode:
    """One entry of nvpmodel.conf. Ids differ between modules: on an Orin Nano, 0 is not the fastest."""

    id: int
    name: str
    all_cores: bool

    @property
    def command(self) -> str:
        """The shell command that selects this mode. It may offer a reboot, without which GPU units stay as they are."""
        return f"sudo nvpmodel -m {self.id}"


@dataclass(frozen=True)
class Jetson:
    """A Jetson's hardware, software and settings. None means that a value cannot be read, as in a container."""

    module: str | None
    l4t: str | None
    package_releases: tuple[str, ...]  # of the installed nvidia-l4t packages
    power_mode: str | None
    fastest_mode: PowerMode | None  # the fastest of the modes that keep every core on
    gpu_clock: str | None
    has_decoder: bool

    @property
    def jetpack(self) -> str | None:
        """The JetPack version that goes with the L4T release."""
        return next((name for start, name in _JETPACKS.items() if self.l4t and self.l4t.startswith(start)), None)

    @property
    def extra(self) -> str:
        """The pip extra that installs this JetPack's NumPy and CuPy. It is inferred if the release is not known."""
        if self.l4t:
            return "jetpack6" if int(self.l4t.partition(".")[0]) <= 36 else "jetpack7"
        return "jetpack6" if "l4t-r36" in platform.release() or sys.version_info < (3, 12) else "jetpack7"


def is_jetson(root: Path = ROOT) -> bool:
    """Tell whether the hardware is a Jetson. JetPack's files do not count: an image with them can run elsewhere."""
    return bool(
        re.search("tegra|l4t", platform.release())  # NVIDIA's kernels, and Yocto's; a rebuilt one may have any name
        or "nvidia,tegra" in read(root / "proc/device-tree/compatible")
        or _module_name(root)
        or any(root.glob("sys/bus/platform/devices/*.host1x"))  # Docker hides the device tree, but not this
    )


def find_jetson(root: Path = ROOT) -> Jetson | None:
    """Describe this Jetson, or the JetPack of an image that is made for one. Return None on other machines."""
    release = re.match(r"# R(\d+) \(release\), REVISION: ([\d.]+)", read(root / "etc/nv_tegra_release"))
    if not (release or is_jetson(root)):
        return None
    packages = _l4t_packages(read(root / "var/lib/dpkg/status"))
    modes = _power_modes(read(root / "etc/nvpmodel.conf"))
    current = read_match(root / "var/lib/nvpmodel/status", r"pmode:0*(\d+)")
    return Jetson(
        _module_name(root),
        f"{release[1]}.{release[2]}" if release else packages.get("nvidia-l4t-core"),
        tuple(sorted(set(packages.values()))),
        next((mode.name for mode in modes if str(mode.id) == current), current),
        max((mode for mode in modes if mode.all_cores), key=_speed_rank, default=None),
        _gpu_clock(root),
        any(any(root.glob(f"usr/lib/{folder}gstreamer-1.0/libgstnvvideo4linux2.so")) for folder in ("*/", "")),
    )


def read(path: Path) -> str:
    """Return a file's text, or nothing if it is missing, needs root, or belongs to a sensor that is off."""
    try:
        return (path.read_bytes() or b"").decode(errors="replace")  # None for EAGAIN, as from a zone that is off
    except OSError:
        return ""


def read_match(path: Path, pattern: str) -> str | None:
    """Return the first group of a pattern's first match in a file."""
    match = re.search(pattern, read(path))
    return match[1] if match else None


def _module_name(root: Path) -> str | None:
    return read_match(root / "proc/device-tree/model", r"([^\0]*(?:Jetson|Orin)[^\0]*)")


def _power_modes(conf: str) -> list[PowerMode]:
    """Parse nvpmodel.conf, where a mode's settings run from its heading to the next heading."""
    uncommented = re.sub(r"#.*", "", conf)
    entries = re.findall(r"<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)\s*>([^<]*)", uncommented)
    return [
        PowerMode(int(number), name, not re.search(r"CPU_ONLINE\s+\S+\s+0\b", settings))
        for number, name, settings in entries
    ]


def _speed_rank(mode: PowerMode) -> tuple[bool, bool, int]:
    """Rank MAXN_SUPER above MAXN, and MAXN above every mode with a power budget."""
    budget = re.search(r"(\d+)W", mode.name)
    return mode.name == "MAXN_SUPER", mode.name == "MAXN", int(budget[1]) if budget else 0


def _l4t_packages(status: str) -> dict[str, str]:
    """Return each installed nvidia-l4t package's release, which may follow its own version: 5.15.148-tegra-36.4.3."""
    releases = {}
    for entry in status.split("\n\n"):
        name = re.match(r"Package: (nvidia-l4t-\S+)", entry)
        release = re.search(r"^Version: (?:.*-)?(3\d\.\d+\.\d+)-\d{14}", entry, re.MULTILINE) if name else None
        if name and release and "Status: install ok installed" in entry.replace("hold ok", "install ok"):
            releases[name[1]] = release[1]
    return releases


def _gpu_clock(root: Path) -> str | None:
    for clock in root.glob("sys/class/devfreq/*.gpu"):
        least, most = (read_match(clock / name, r"(\d+)\d{6}") for name in ("min_freq", "max_freq"))
        if least and most:
            return f"{least} to {most} MHz"
    return None
