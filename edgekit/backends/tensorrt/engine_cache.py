"""Where engines are kept. Each is a plain plan, with a record beside it that ties it to a graph and a machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from edgekit.bundle import Bundle, GraphVariant, cache_folder, sha256
from edgekit.bundle.reader import CHECKSUM, ENGINES_FOLDER, MANIFEST_FILE, damaged
from edgekit.bundle.writer import write_files
from edgekit.device import GpuModel


@dataclass(frozen=True)
class Target:
    gpu: GpuModel | None  # only TensorRT-RTX builds without one
    tensorrt: str
    dla: int | None = None

    @property
    def slug(self) -> str:
        gpu = f"{self.gpu.name} sm{self.gpu.capability} x{self.gpu.multiprocessors}" if self.gpu else "no gpu"
        dla = "" if self.dla is None else f" dla{self.dla}"
        return re.sub(r"[^a-z0-9.]+", "-", f"{gpu} {self.tensorrt}{dla}".lower())


@dataclass(frozen=True)
class Trial:
    """What an engine did on the GPU that it was built on."""

    error: float
    network_ms: float
    mapped_input: bool  # kernels read frames from pinned host memory, which was faster than copying them
    verdict: str = "PASS"  # the self-test's, as a line for people


@dataclass(frozen=True)
class EngineRecord:
    target: Target
    graph: GraphVariant
    graph_sha256: str
    plan_sha256: str
    trial: Trial | None  # None: it has never run, and no Detector loads it
    fell_back: tuple[str, ...] = ()  # the layers that a DLA leaves to the GPU
    fallback: tuple[str, ...] = ()  # why it is not of the preferred variant; empty if it is
    warnings: tuple[str, ...] = ()  # of its build, mostly TensorRT's
    plugin_layers: tuple[str, ...] = ()  # that the engine inspector lists


class CachedEngine(NamedTuple):
    path: Path
    plan: bytes
    record: EngineRecord


def folders(bundle: Bundle) -> tuple[Path, Path]:
    """The bundle's own, and the one that serves where that is read-only."""
    return bundle.path / ENGINES_FOLDER, cache_folder() / ENGINES_FOLDER / _manifest_key(bundle)


def _manifest_key(bundle: Bundle) -> str:
    """Of the fields as they were written, so that a later edgekit's new fields do not lose the cached engines."""
    try:
        fields = msgspec.json.decode((bundle.path / MANIFEST_FILE).read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError) as error:
        raise damaged(bundle.path, f"{MANIFEST_FILE} cannot be read: {error}") from None
    return sha256(msgspec.json.encode({name: value for name, value in fields.items() if name != CHECKSUM}))


def writable_folder(bundle: Bundle) -> Path:
    own, cached = folders(bundle)
    folder = own if os.access(own if own.exists() else bundle.path, os.W_OK) else cached
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def save(folder: Path, plan: bytes, record: EngineRecord) -> CachedEngine:
    path = folder / f"{record.target.slug}.engine"
    write_files({path: plan, path.with_suffix(".json"): msgspec.json.format(msgspec.json.encode(record))})
    return CachedEngine(path, plan, record)


def find(bundle: Bundle, target: Target) -> CachedEngine | str:
    """The engine for this machine, or why there is none. TensorRT never sees a file that fails these checks."""
    paths = [path for folder in folders(bundle) if (path := folder / f"{target.slug}.engine").exists()]
    checked = [_checked(path, bundle, target) for path in paths]
    if engines := [found for found in checked if isinstance(found, CachedEngine)]:
        # A read-only bundle can hold a fallback, and the cache a later build.
        return min(engines, key=lambda engine: _rank(bundle, engine.record))
    problems = [f"{path.name} {found}" for path, found in zip(paths, checked, strict=True)]
    for path in sorted((bundle.path / ENGINES_FOLDER).glob("*.engine")):
        if (record := _record_of(path)) and record.target != target and record.target.dla == target.dla:
            problems.append(f"{path.name} {_mismatch(record.target, target)}")
    return problems[0] if problems else f"the bundle has no {'' if target.dla is None else 'DLA '}engine yet"


def _rank(bundle: Bundle, record: EngineRecord) -> tuple[bool, int, int]:
    """A DLA's own graph comes last in the manifest, and first on a DLA."""
    return record.graph.ranges is None, bundle.manifest.graphs.index(record.graph), len(record.warnings)


def _checked(path: Path, bundle: Bundle, target: Target) -> CachedEngine | str:
    record = _record_of(path)
    if record is None:
        return "has no readable record beside it"
    if record.target != target:
        return _mismatch(record.target, target)
    if record.graph not in bundle.manifest.graphs or bundle.manifest.files[record.graph.file] != record.graph_sha256:
        return "was built from another model"
    if record.trial is None:
        return "has never been verified"
    try:
        plan = path.read_bytes()
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if (digest := sha256(plan)) == record.plan_sha256:
        return CachedEngine(path, plan, record)
    if not plan:
        return "is empty"
    return "is an ONNX file, not an engine" if digest in bundle.manifest.files.values() else "is cut off or was changed"


def _record_of(engine: Path) -> EngineRecord | None:
    try:
        return msgspec.json.decode(engine.with_suffix(".json").read_bytes(), type=EngineRecord)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def _mismatch(built: Target, here: Target) -> str:
    if built.gpu != here.gpu:
        return f"was built for {built.gpu or 'no GPU'}, and this is {here.gpu}"
    return f"was built by {built.tensorrt}, and this is {here.tensorrt}"
