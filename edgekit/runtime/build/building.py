"""Getting this machine an engine: the first of a bundle's graphs that builds and passes the self-test."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from edgekit.backends.cuda.gpu import Gpu, import_cupy
from edgekit.backends.tensorrt import engine_cache as store
from edgekit.backends.tensorrt.dla import check_dla
from edgekit.backends.tensorrt.engine_cache import CachedEngine, EngineRecord, Target
from edgekit.backends.tensorrt.execution import TensorRTExecutor
from edgekit.backends.tensorrt.library import installed_module, load_tensorrt
from edgekit.bundle import Bundle, GraphVariant, sha256
from edgekit.device import GpuModel, find_gpu
from edgekit.errors import EngineError
from edgekit.progress import Progress, silent
from edgekit.runtime.build import variants
from edgekit.runtime.build.supervisor import PLAN_FILE, Job, Outcome, WorkerError, run_worker

log = logging.getLogger("edgekit")

_ON_THE_DEVICE = "Copy the bundle to the device and run `edgekit build` there, or let the first Detector build it."
_SMALL_WORKSPACE = (
    "After running out of memory, the engine was built in a small workspace and may be slower."
    " Build it again when more memory is free."
)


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


def usable_engine(bundle: Bundle, gpu: GpuModel, build: bool, dla: int | None = None) -> CachedEngine:
    """Logs, at every load, why the engine is a fallback and what its build warned of."""
    target = this_target(gpu, dla)
    found = store.find(bundle, target)
    if not isinstance(found, CachedEngine):
        if not build:
            command = variants.build_command(dla)
            raise EngineError(f"No engine fits this machine: {found}. Run `{command}` on {bundle.path}.")
        log.warning("Building an engine, which takes minutes, because %s.", found)
        with _exclusive(bundle) as folder:
            found = store.find(bundle, target)  # another process may have built it meanwhile
            if not isinstance(found, CachedEngine):
                plan, record = _first_that_works(bundle, variants.graphs_for(bundle, target), target, silent)
                found = store.save(folder, plan, record)
                log.warning("%s", _summary(record))
    record = variants.reviewed(bundle, found.record)
    if record.fallback:
        log.warning("%s", "\n  ".join([variants.fallback_notice(bundle, record), *record.fallback]))
    if record.warnings:
        log.warning("%s", "\n  ".join([f"The engine of {bundle.path} was built with warnings:", *record.warnings]))
    return found._replace(record=record)


def load_executor(gpu: Gpu, engine: CachedEngine) -> TensorRTExecutor:
    return TensorRTExecutor(gpu, engine.plan, bool(engine.record.graph.plugins), engine.record.target.dla)


def build_engine(bundle: Bundle, progress: Progress = silent, dla: int | None = None) -> list[str]:
    """Make this machine's engine afresh, from the preferred variant on. Logs what went wrong, and returns a summary.

    The old engine stays until the new one has passed.
    """
    target = this_target(find_gpu(), dla)
    with _exclusive(bundle) as folder:
        old = _saved_record(bundle, target)
        working = old.graph if old and not variants.runs_bodies(old) else None
        plan, record = _first_that_works(bundle, variants.graphs_for(bundle, target), target, progress, working)
        store.save(folder, plan, record)
    record = variants.reviewed(bundle, record)
    for line in (*record.fallback, *record.warnings):
        log.warning("%s", line)
    lines = [_summary(record)]
    if record.trial and record.graph.precision == "int8" and dla is None:
        lines += _race_fp16(bundle, target, record.trial.network_ms, progress)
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


def refuse_fallback(bundle: Bundle, dla: int | None = None) -> None:
    """Raises if this machine has an engine and that engine is a fallback. It ends a command that has built one."""
    if any(next(folder.glob("*.engine"), None) for folder in store.folders(bundle)) and (gpu := find_gpu()):
        record = _saved_record(bundle, Target(gpu, load_tensorrt().name, dla))
        if record and variants.reviewed(bundle, record).fallback:
            raise EngineError(
                f"{variants.fallback_notice(bundle, record)} With --allow-fallback, that command accepts a fallback."
            )


def _saved_record(bundle: Bundle, target: Target) -> EngineRecord | None:
    found = store.find(bundle, target)
    return found.record if isinstance(found, CachedEngine) else None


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


def _first_that_works(
    bundle: Bundle,
    graphs: Sequence[GraphVariant],
    target: Target,
    progress: Progress,
    working: GraphVariant | None = None,
) -> tuple[bytes, EngineRecord]:
    """`working` already has an engine, which gives way to a later variant only if a new one fails its verification."""
    failures: list[str] = []
    for graph in filter(variants.has_libraries, graphs):
        try:
            plan, record = _built_and_verified(bundle, graph, target, progress)
        except WorkerError as error:
            failures.append(str(error))
            if graph == working and (error.stage == "build" or error.out_of_memory):
                raise EngineError(
                    "\n".join([*failures, f"The engine built earlier from {graph.file} stays."])
                ) from None
        else:
            return plan, replace(record, fallback=tuple(failures))
    raise EngineError("\n".join(["No graph gave a working engine. Run `edgekit inspect` on the model.", *failures]))


def _built_and_verified(
    bundle: Bundle, graph: GraphVariant, target: Target, progress: Progress, small_workspace: bool = False
) -> tuple[bytes, EngineRecord]:
    """Running out of memory says nothing about the graph, so it gets a second attempt."""
    graph_sha256 = sha256(bundle.read(graph.file))  # a damaged bundle is no reason to fall back
    with tempfile.TemporaryDirectory(prefix="edgekit-") as name:
        folder, job = Path(name), Job("build", os.fsencode(bundle.path), graph, target.dla, small_workspace)
        try:
            built = tried = _run_on(bundle, job, folder, progress)
            if target.gpu:  # a second process loads the plan as an application will, with nothing left over
                tried = _run_on(
                    bundle, replace(job, stage="verify", plugin_layers=built.plugin_layers), folder, progress
                )
        except WorkerError as error:
            if small_workspace or not error.out_of_memory:
                raise
            log.warning("%s ran out of memory, so it is built once more in a smaller workspace.", graph.file)
            return _built_and_verified(bundle, graph, target, progress, small_workspace=True)
        plan = (folder / PLAN_FILE).read_bytes()
    warnings = dict.fromkeys([*[_SMALL_WORKSPACE] * small_workspace, *built.warnings, *tried.warnings])
    record = EngineRecord(target, graph, graph_sha256, sha256(plan), tried.trial, built.fell_back)
    return plan, replace(record, warnings=tuple(warnings), plugin_layers=tried.plugin_layers)


def _run_on(bundle: Bundle, job: Job, folder: Path, progress: Progress) -> Outcome:
    """The worker opens the bundle by its path, so whatever it answers holds only if that is still the same bundle."""
    bundle.check_not_replaced()
    try:
        return run_worker(job, folder, progress)
    finally:
        bundle.check_not_replaced()


def _summary(record: EngineRecord) -> str:
    built = f"{record.target.tensorrt} built {record.graph.file} ({record.graph.precision.upper()})"
    if record.trial is None:
        return f"{built}, but with no GPU here that engine has never run and is not for a Jetson. {_ON_THE_DEVICE}"
    frames = "mapped" if record.trial.mapped_input else "copied"
    where = str(record.target.gpu)
    if record.target.dla is not None:
        layers = ", ".join(record.fell_back) or "none"
        where = f"DLA core {record.target.dla} of {where}. Layers that fall back to the GPU: {layers}"
    if count := len(record.plugin_layers):
        where += f". The engine inspector lists {count} plugin layer{'s' * (count > 1)}"
    return (
        f"{built} for {where}. It takes {record.trial.network_ms:.2f} ms. Host frames are {frames}, which was the"
        f" faster way. Self-test {record.trial.verdict}."
    )


def _race_fp16(bundle: Bundle, target: Target, int8_ms: float, progress: Progress) -> list[str]:
    graphs = [graph for graph in variants.graphs_for(bundle, target) if graph.precision == "fp16"]
    try:
        fp16 = _first_that_works(bundle, graphs, target, progress)[1].trial
    except EngineError:
        return ["INT8 could not be timed against FP16, since no FP16 graph gave a working engine."]
    assert fp16
    times = f"INT8 takes {int8_ms:.2f} ms here and FP16 {fp16.network_ms:.2f} ms"
    if int8_ms < fp16.network_ms:
        return [f"{times}."]
    return [f"{times}, so INT8 is not the faster. Convert again with --precision fp16."]
