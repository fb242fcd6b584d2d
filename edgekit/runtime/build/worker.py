"""The child process that builds or tries one engine, since TensorRT can crash on the way.

Its argument is a file that holds a Job, and it writes an Answer a line. Both are JSON.
"""

import logging
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import Executor
from edgekit.backends.plugins import BUILT_IN, builtin_library
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.dla import Dla
from edgekit.backends.tensorrt.engine_cache import Trial
from edgekit.backends.tensorrt.execution import TensorRTExecutor
from edgekit.backends.tensorrt.library import load_tensorrt
from edgekit.backends.tensorrt.plugin_layers import Plugins
from edgekit.bundle import Bundle, GraphVariant, cache_folder
from edgekit.compare.selftest import SelfTest
from edgekit.device import find_gpu
from edgekit.errors import EdgekitError, EngineError
from edgekit.progress import Progress
from edgekit.runtime.build.building import this_target
from edgekit.runtime.build.supervisor import PLAN_FILE, Answer, Job, Outcome
from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline
from edgekit.runtime.frames import describe
from edgekit.runtime.inference import FrameSet, stored_sample
from edgekit.runtime.verification import run_self_test
from edgekit.tasks.task import CallOptions

_TIMED_RUNS, _TIMED_SECONDS = 100, 0.5  # whichever is reached first
_FIRST_RUNS = 2
_USUAL_FRAME = (1920, 1080)


def build(bundle: Bundle, job: Job, progress: Progress) -> Outcome:
    graph = job.graph
    ranges = msgspec.json.decode(bundle.read(graph.ranges)) if graph.ranges else None
    dla = None if job.dla is None else Dla(job.dla, ranges)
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
        small_workspace=job.small_workspace,
        timing_cache=cache_folder() / "timing" / f"{this_target(find_gpu()).slug}.cache",
        progress=progress,
    )
    Path(PLAN_FILE).write_bytes(plan)
    return Outcome(
        fell_back=tuple(dla.fell_back if dla else ()), plugin_layers=tuple(plugins.layers if plugins else ())
    )


def verify(bundle: Bundle, job: Job) -> Outcome:
    gpu, plan = Gpu(), Path(PLAN_FILE).read_bytes()

    def load() -> Executor:
        executor = TensorRTExecutor(gpu, plan, bool(job.graph.plugins), job.dla)
        if job.plugin_layers and (missing := executor.missing_layers(job.plugin_layers)):
            raise EngineError(f"the engine inspector does not list the plugin layer {', '.join(missing)}")
        return executor

    return Outcome(try_out(gpu, load, bundle, job.graph), plugin_layers=job.plugin_layers)


def try_out(gpu: Gpu, load_executor: Callable[[], Executor], bundle: Bundle, graph: GraphVariant) -> Trial:
    """Run the self-test, and time a host frame both mapped and copied."""
    spec, self_test = bundle.manifest.spec, SelfTest.read(bundle)
    width, height = spec.frame or _USUAL_FRAME
    sample = [describe(np.full((height, width, 3), recipe.pad, np.uint8)) for recipe in spec.recipes]
    sample = sample or list(stored_sample(spec, self_test.images[0]))
    verdicts, medians = [], {}
    for mapped in (False, True):
        pipeline = CudaPipeline(gpu, load_executor, spec, CallOptions(), mapped=mapped)
        try:
            verdicts.append(run_self_test(self_test, spec, graph, pipeline).require())
            times = _stage_times(pipeline, sample)
        finally:
            pipeline.close()
        medians[mapped] = {stage: statistics.median(seconds) for stage, seconds in times.items()}
    fastest = min(medians, key=lambda mapped: medians[mapped]["upload"] + medians[mapped]["preprocess"])
    network_ms = 1000 * min(stages["network"] for stages in medians.values())
    return Trial(verdicts[fastest].error, network_ms, fastest, str(verdicts[fastest]))


def _stage_times(pipeline: CudaPipeline, sample: FrameSet) -> dict[str, list[float]]:
    """The first runs show how many more there is time for."""
    first = pipeline.stage_times(sample, CallOptions(), _FIRST_RUNS)
    runs = int(_TIMED_SECONDS / sum(seconds[-1] for seconds in first.values()))
    return pipeline.stage_times(sample, CallOptions(), min(runs, _TIMED_RUNS)) if runs > _FIRST_RUNS else first


def _plugin_library(bundle: Bundle, name: str) -> Path:
    if name == BUILT_IN and (library := builtin_library()):
        return library
    content, copy = bundle.read(name), Path("plugins", name).absolute()
    copy.parent.mkdir(exist_ok=True)
    copy.write_bytes(content)
    return copy


def main(job_file: str) -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever native code prints belongs in the log
    logging.basicConfig(level=logging.DEBUG, format="%(message)s")

    def answer(**fields: Any) -> None:
        try:
            answers.write(msgspec.json.encode(Answer(**fields)) + b"\n")
        except BrokenPipeError:  # the parent is gone, and TensorRT would swallow an exception and build on
            os._exit(1)

    try:
        job = msgspec.json.decode(Path(job_file).read_bytes(), type=Job)
        bundle = Bundle.open(os.fsdecode(job.bundle))
        done = build(bundle, job, lambda *step: answer(progress=step)) if job.stage == "build" else verify(bundle, job)
        answer(done=replace(done, warnings=tuple(load_tensorrt().warnings)))
    except (EdgekitError, OSError) as error:
        answer(failed=str(error))
    except MemoryError:
        answer(failed="the process ran out of memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
