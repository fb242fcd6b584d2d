"""Getting this machine an engine: the first of a bundle's graphs that builds and passes the self-test."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edgekit.backends.tensorrt.dla import check_dla
from edgekit.backends.tensorrt.executor import TensorRTExecutor
from edgekit.backends.tensorrt.library import installed_module, load_tensorrt
from edgekit.bundle import Bundle, Graph, sha256
from edgekit.device import GpuModel, find_gpu
from edgekit.errors import EngineError
from edgekit.progress import Progress, silent
from edgekit.runtime.cuda.gpu import Gpu, import_cupy
from edgekit.runtime.engines import store
from edgekit.runtime.engines.store import Engine, Record, Target, Trial
from edgekit.runtime.engines.supervisor import run_worker

log = logging.getLogger("edgekit")

_ON_THE_DEVICE = "Copy the bundle to the device and run `edgekit build` there, or let the first Detector build it."


def this_target(gpu: GpuModel | None, dla: int | None = None) -> Target:
    """Raises where an engine cannot be made and tried here."""
    tensorrt = load_tensorrt()
    if gpu:
        import_cupy()
    elif not tensorrt.is_rtx:
        raise EngineError(f"{tensorrt.name} builds only on the GPU that will run the engine, and there is none here.")
    if dla is not None:
        check_dla(tensorrt, dla)
    return Target(gpu, tensorrt.name, dla)


def usable_engine(bundle: Bundle, gpu: GpuModel, build: bool, dla: int | None = None) -> Engine:
    target = this_target(gpu, dla)
    found = store.find(bundle, target)
    if isinstance(found, Engine):
        return found
    if not build:
        command = "edgekit build" if dla is None else f"edgekit build --dla {dla}"
        raise EngineError(f"No engine fits this machine: {found}. Run `{command}` on {bundle.path}.")
    log.warning("Building an engine, which takes minutes, because %s.", found)
    with _exclusive(bundle) as folder:
        if isinstance(found := store.find(bundle, target), Engine):  # another process built it meanwhile
            return found
        plan, record, failures = _first_that_works(bundle, _graphs_for(bundle, target), target, silent)
        engine = store.save(folder, plan, record)
    for line in (*failures, _summary(record)):
        log.warning("%s", line)
    return engine


def load_executor(gpu: Gpu, engine: Engine) -> TensorRTExecutor:
    return TensorRTExecutor(engine.plan, bool(engine.record.graph.plugins), engine.record.target.dla)


def build_engine(bundle: Bundle, progress: Progress = silent, dla: int | None = None) -> list[str]:
    """Make this machine's engine afresh. The old one stays until the new one has passed. Returns what to tell."""
    target = this_target(find_gpu(), dla)
    with _exclusive(bundle) as folder:
        plan, record, failures = _first_that_works(bundle, _graphs_for(bundle, target), target, progress)
        store.save(folder, plan, record)
    lines = [*failures, _summary(record)]
    if record.trial and record.graph.precision == "int8" and dla is None:
        lines += _race_fp16(bundle, target, record.trial, progress)
    return lines


def build_if_possible(bundle: Bundle, progress: Progress = silent, dla: int | None = None) -> list[str]:
    """As `build_engine`, but a machine that could not run the engine is told so, and is no failure."""
    if not installed_module():
        return [f"No engine was built, as TensorRT is not installed here. {_ON_THE_DEVICE}"]
    try:
        if this_target(find_gpu()).gpu is None:
            return build_engine(bundle, progress, dla)
    except EngineError as error:
        return [f"No engine was built. {error} {_ON_THE_DEVICE}"]
    return build_engine(bundle, progress, dla)


@contextmanager
def _exclusive(bundle: Bundle) -> Iterator[Path]:
    """The folder to save in. Two builds at once would spoil each other's timings and could run out of memory."""
    from filelock import FileLock

    try:
        folder = store.writable_folder(bundle)
        with FileLock(folder / ".lock"):
            yield folder
    except OSError as error:
        raise EngineError(f"The engine cannot be saved: {error}. Set EDGEKIT_CACHE to a writable folder.") from None


def _graphs_for(bundle: Bundle, target: Target) -> list[Graph]:
    graphs = bundle.manifest.graphs
    if target.dla is None:
        return [graph for graph in graphs if graph.gpu]
    if load_tensorrt().has_weak_typing:  # there a DLA takes no Q/DQ, and keeps no part in FP32
        usable = [one for one in graphs if one.ranges] + [one for one in graphs if one.precision == "fp16"]
        usable = [graph for graph in usable if not (graph.plugins or graph.needs_fp32)]
    else:
        usable = [graph for graph in graphs if graph.gpu and graph.precision != "fp32" and not graph.plugins]
    if not usable:
        raise EngineError(
            "A DLA computes in FP16 or INT8, and this bundle is FP32 or has parts that must stay so."
            " Convert with --precision fp16 and --calib, or leave DLA out."
        )
    return usable


def _first_that_works(
    bundle: Bundle, graphs: Sequence[Graph], target: Target, progress: Progress
) -> tuple[bytes, Record, list[str]]:
    failures = []
    for graph in graphs:
        graph_sha256 = sha256(bundle.read(graph.file))  # a damaged bundle is no reason to fall back
        with tempfile.TemporaryDirectory(prefix="edgekit-") as folder:
            path = Path(folder, "plan")
            try:
                fell_back = run_worker("build", bundle, graph, target.dla, path, progress)
                # A second process loads the plan as an application will, with nothing left over from the build.
                trial = Trial(**run_worker("verify", bundle, graph, target.dla, path, progress)) if target.gpu else None
            except EngineError as error:
                failures.append(str(error))
                continue
            plan = path.read_bytes()
        return plan, Record(target, graph, graph_sha256, sha256(plan), trial, tuple(fell_back)), failures
    raise EngineError("\n".join(["No graph gave a working engine. Run `edgekit inspect` on the model.", *failures]))


def _summary(record: Record) -> str:
    built = f"{record.target.tensorrt} built {record.graph.file} ({record.graph.precision.upper()})"
    if record.trial is None:
        return f"{built}, but with no GPU here that engine has never run and is not for a Jetson. {_ON_THE_DEVICE}"
    frames = "mapped" if record.trial.mapped_input else "copied"
    where = str(record.target.gpu)
    if record.target.dla is not None:
        layers = ", ".join(record.fell_back) or "none"
        where = f"DLA core {record.target.dla} of {where}. Layers that fall back to the GPU: {layers}"
    return (
        f"{built} for {where}. It takes {record.trial.network_ms:.2f} ms. Host frames are {frames}, which was the"
        f" faster way. Self-test {record.trial.verdict}."
    )


def _race_fp16(bundle: Bundle, target: Target, int8: Trial, progress: Progress) -> list[str]:
    graphs = [graph for graph in _graphs_for(bundle, target) if graph.precision == "fp16"]
    try:
        fp16 = _first_that_works(bundle, graphs, target, progress)[1].trial
    except EngineError:
        return ["INT8 could not be timed against FP16, since no FP16 graph gave a working engine."]
    assert fp16
    times = f"INT8 takes {int8.network_ms:.2f} ms here and FP16 {fp16.network_ms:.2f} ms"
    if int8.network_ms < fp16.network_ms:
        return [f"{times}."]
    return [f"{times}, so INT8 is not the faster. Convert again with --precision fp16."]
