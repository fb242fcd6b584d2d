"""Building and verifying one engine in child processes, since TensorRT can crash on the way.

The parent pickles a job into a private folder. The child runs it there, and writes one WorkerMessage a line, as JSON.
"""

import logging
import os
import pickle
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import msgspec

from edgekit.backends.backend import EngineVerifier, GpuLoader, VerificationRun
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.plugins import BUILT_IN, builtin_library
from edgekit.backends.tensorrt.builder import Plugins, build_plan
from edgekit.backends.tensorrt.dla import Dla
from edgekit.backends.tensorrt.engine_cache import EngineRecord, EngineTarget, current_target
from edgekit.backends.tensorrt.execution import TensorRTExecutor
from edgekit.backends.tensorrt.library import load_tensorrt
from edgekit.bundle import Bundle, GraphVariant, cache_folder, sha256
from edgekit.device import find_gpu
from edgekit.device.children import describe_exit, start_python
from edgekit.errors import EdgekitError, EngineError
from edgekit.progress import Progress

log = logging.getLogger("edgekit")

_JOB_FILE, _PLAN_FILE = "job.pickle", "plan"  # in the children's working folder
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|lack of memory|cudaErrorMemoryAllocation", re.IGNORECASE)
_SMALL_WORKSPACE = (
    "After running out of memory, the engine was built in a small workspace and may be slower."
    " Build it again when more memory is free."
)


@dataclass(frozen=True)
class WorkerResult:
    """What a job found out. The fields are those of an EngineRecord."""

    verification: VerificationRun | None = None
    gpu_layers: tuple[str, ...] = ()
    plugin_layers: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerMessage:
    """One line from the child, with one field set."""

    progress: tuple[str, int, int] | None = None
    result: WorkerResult | None = None
    error: str | None = None


@dataclass(frozen=True)
class BuildJob:
    """The first child's job."""

    stage: ClassVar = "build"
    graph: GraphVariant
    dla: int | None
    small_workspace: bool

    def run(self, bundle: Bundle, progress: Progress) -> WorkerResult:
        """Build the graph variant, and leave its plan in the working folder."""
        graph = self.graph
        ranges = msgspec.json.decode(bundle.read(graph.ranges)) if graph.ranges else None
        dla = None if self.dla is None else Dla(self.dla, ranges)
        plugins = Plugins([_plugin_library(bundle, name) for name in graph.plugins]) if graph.plugins else None
        weak_types = {graph.precision} if graph.weakly_typed or dla else set()
        if weak_types and not graph.needs_fp32:
            weak_types.add("fp16")
        plan = build_plan(
            bundle.read(graph.file),
            bundle.manifest.spec.batch,
            weak_types=sorted(weak_types),
            fp32_tensors=graph.fp32_tensors,
            dla=dla,
            plugins=plugins,
            small_workspace=self.small_workspace,
            timing_cache=cache_folder() / "timing" / f"{current_target(find_gpu()).slug}.cache",
            progress=progress,
        )
        Path(_PLAN_FILE).write_bytes(plan)
        return WorkerResult(None, tuple(dla.gpu_layers if dla else ()), tuple(plugins.layers if plugins else ()))


@dataclass(frozen=True)
class VerifyJob:
    """The second child's job. A fresh process loads the plan as an application will, with nothing left of the build."""

    stage: ClassVar = "verify"
    graph: GraphVariant
    dla: int | None
    plugin_layers: tuple[str, ...]
    verifier: EngineVerifier

    def run(self, bundle: Bundle, progress: Progress) -> WorkerResult:
        """Check that the plan in the working folder holds the plugin layers, and pass it to the verifier."""
        gpu, plan = Gpu(), Path(_PLAN_FILE).read_bytes()

        def load_executor() -> TensorRTExecutor:
            executor = TensorRTExecutor(gpu, plan, bool(self.graph.plugins), self.dla)
            if self.plugin_layers and (missing := executor.missing_layers(self.plugin_layers)):
                raise EngineError(f"the engine inspector does not list the plugin layer {', '.join(missing)}")
            return executor

        verification = self.verifier(bundle, self.graph, GpuLoader(gpu, load_executor))
        return WorkerResult(verification, plugin_layers=self.plugin_layers)


class WorkerError(EngineError):
    """A child failed. The message begins with the graph variant's file name."""

    def __init__(self, job: BuildJob | VerifyJob, cause: str, log_file: str) -> None:
        super().__init__(f"{job.graph.file} failed to {job.stage}: {cause.rstrip('.')}. The log is {log_file}.")
        self.stage, self.out_of_memory = job.stage, bool(_OUT_OF_MEMORY.search(cause))


def build_variant(
    bundle: Bundle,
    graph: GraphVariant,
    target: EngineTarget,
    verifier: EngineVerifier,
    progress: Progress,
    small_workspace: bool = False,
) -> tuple[bytes, EngineRecord]:
    """Build one graph variant and, if there is a GPU, verify it. Return the plan and its record, or raise WorkerError.

    Running out of memory says nothing about the graph, so it leads to a second attempt in a smaller workspace.
    """
    graph_sha256 = sha256(bundle.read(graph.file))  # read here, so that a damaged bundle raises and does not fall back
    with tempfile.TemporaryDirectory(prefix="edgekit-") as name:
        folder = Path(name)
        try:
            built = verified = _run_in_child(BuildJob(graph, target.dla, small_workspace), bundle, folder, progress)
            if target.gpu:
                job = VerifyJob(graph, target.dla, built.plugin_layers, verifier)
                verified = _run_in_child(job, bundle, folder, progress)
        except WorkerError as error:
            if small_workspace or not error.out_of_memory:
                raise
            log.warning("%s ran out of memory, so it is built once more in a smaller workspace.", graph.file)
            return build_variant(bundle, graph, target, verifier, progress, small_workspace=True)
        plan = (folder / _PLAN_FILE).read_bytes()
    warnings = dict.fromkeys([*[_SMALL_WORKSPACE] * small_workspace, *built.warnings, *verified.warnings])
    return plan, EngineRecord(
        target,
        graph,
        graph_sha256,
        sha256(plan),
        verified.verification,
        built.gpu_layers,
        warnings=tuple(warnings),
        plugin_layers=verified.plugin_layers,
    )


def _run_in_child(job: BuildJob | VerifyJob, bundle: Bundle, folder: Path, progress: Progress) -> WorkerResult:
    """Run a job, and keep TensorRT's whole log if it fails."""
    bundle.check_not_replaced()  # before and after, since the child opens the bundle by its path
    (folder / _JOB_FILE).write_bytes(pickle.dumps((job, bundle.path)))
    message, code = WorkerMessage(), f"from {__name__} import main; main()"
    with tempfile.TemporaryFile() as child_log:
        with start_python(code, stdout=subprocess.PIPE, stderr=child_log, cwd=folder) as child:
            try:
                for line in child.stdout or ():
                    if line.startswith(b"{") and line.endswith(b"\n"):  # a kill can cut the last one short
                        message = msgspec.json.decode(line, type=WorkerMessage)
                        if message.progress:
                            progress(*message.progress)
            except BaseException:
                child.kill()
                raise
        bundle.check_not_replaced()
        if message.result:
            return message.result
        child_log.seek(0)
        with tempfile.NamedTemporaryFile(prefix=f"edgekit-{job.stage}-", suffix=".log", delete=False) as kept:
            shutil.copyfileobj(child_log, kept)
    raise WorkerError(job, message.error or f"the process {describe_exit(child.returncode)}", kept.name)


def main() -> None:
    """Run the job in the working folder. This is the child's entry point."""
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever native code prints belongs in the log
    logging.basicConfig(level=logging.DEBUG, format="%(message)s")

    def send(message: WorkerMessage) -> None:
        try:
            pipe.write(msgspec.json.encode(message) + b"\n")
        except BrokenPipeError:  # the parent is gone, and TensorRT would swallow an exception and go on building
            os._exit(1)

    try:
        job, path = pickle.loads(Path(_JOB_FILE).read_bytes())
        result = job.run(Bundle.open(path), lambda stage, done, total: send(WorkerMessage((stage, done, total))))
        send(WorkerMessage(result=replace(result, warnings=tuple(load_tensorrt().warnings))))
    except (EdgekitError, OSError) as error:
        send(WorkerMessage(error=str(error)))
    except MemoryError:
        send(WorkerMessage(error="the process ran out of memory"))


def _plugin_library(bundle: Bundle, name: str) -> Path:
    if name == BUILT_IN and (library := builtin_library()):
        return library
    content, copy = bundle.read(name), Path("plugins", name).absolute()
    copy.parent.mkdir(exist_ok=True)
    copy.write_bytes(content)
    return copy
