"""Running the worker, and surviving whatever becomes of it."""

import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import msgspec

from edgekit.backends.tensorrt.engine_cache import Trial
from edgekit.bundle import GraphVariant
from edgekit.device.children import child_environment
from edgekit.errors import EngineError
from edgekit.progress import Progress

WORKER = (sys.executable, "-m", "edgekit.runtime.build.worker")

PLAN_FILE = "plan"  # in the worker's folder: the first stage writes it, and the second reads it

_JOB_FILE = "job.json"
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|lack of memory|cudaErrorMemoryAllocation", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    stage: Literal["build", "verify"]
    bundle: bytes  # a path, which need not be UTF-8
    graph: GraphVariant
    dla: int | None
    small_workspace: bool = False
    plugin_layers: tuple[str, ...] = ()  # that the engine must hold


@dataclass(frozen=True)
class Outcome:
    trial: Trial | None = None
    fell_back: tuple[str, ...] = ()
    plugin_layers: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answer:
    """One line from the worker, which sets one field."""

    progress: tuple[str, int, int] | None = None
    done: Outcome | None = None
    failed: str | None = None


class WorkerError(EngineError):
    """Its message begins with the graph's file."""

    def __init__(self, job: Job, cause: str, log: str) -> None:
        super().__init__(f"{job.graph.file} failed to {job.stage}: {cause.rstrip('.')}. The log is {log}.")
        self.stage, self.out_of_memory = job.stage, bool(_OUT_OF_MEMORY.search(cause))


def run_worker(job: Job, folder: Path, progress: Progress) -> Outcome:
    """A failure names the stage, and keeps TensorRT's whole log."""
    (folder / _JOB_FILE).write_bytes(msgspec.json.encode(job))
    last = Answer()
    with tempfile.TemporaryFile() as log:
        command, environment = [*WORKER, _JOB_FILE], child_environment()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment, cwd=folder) as child:
            try:
                for line in child.stdout or ():
                    if line.startswith(b"{") and line.endswith(b"\n"):  # a kill can cut the last one short
                        last = msgspec.json.decode(line, type=Answer)
                        if last.progress:
                            progress(*last.progress)
            except BaseException:
                child.kill()
                raise
        if last.done:
            return last.done
        raise WorkerError(job, last.failed or _cause_of_death(child.returncode), _keep(log, job.stage))


def _cause_of_death(code: int) -> str:
    if code == -9:
        return "the process was killed, most likely for lack of memory; close other programs or add swap"
    return f"the process crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"


def _keep(log: IO[bytes], stage: str) -> str:
    log.seek(0)
    with tempfile.NamedTemporaryFile(prefix=f"edgekit-{stage}-", suffix=".log", delete=False) as kept:
        shutil.copyfileobj(log, kept)
    return kept.name
