"""The child process that builds or tries one engine, since TensorRT can crash on the way.

Its arguments are a stage, a bundle, a graph's number, a DLA core or null, and the plan's path. It answers in JSON.
"""

import functools
import logging
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgekit.backends.executor import Executor
from edgekit.backends.plugins import builtin_library
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.dla import Dla
from edgekit.backends.tensorrt.executor import TensorRTExecutor
from edgekit.bundle import Bundle, Graph, cache_folder
from edgekit.device import find_gpu
from edgekit.errors import EdgekitError, EngineError
from edgekit.progress import Progress
from edgekit.runtime.cuda.gpu import Gpu
from edgekit.runtime.cuda.pipeline import CudaPipeline
from edgekit.runtime.engines.building import this_target
from edgekit.runtime.engines.store import Trial
from edgekit.runtime.frames import describe
from edgekit.runtime.options import Options
from edgekit.runtime.pipeline import stored_sample
from edgekit.runtime.selftest import SelfTest

_TIMED_RUNS = 100
_USUAL_FRAME = (1920, 1080)


def build(bundle: Bundle, graph: Graph, core: int | None, plan: Path, progress: Progress) -> list[str]:
    """Returns the layers that a DLA leaves to the GPU."""
    ranges = msgspec.json.decode(bundle.read(graph.ranges)) if graph.ranges else None
    dla = None if core is None else Dla(core, ranges)
    weak_types = {graph.precision} if graph.weakly_typed or dla else set()
    if weak_types and not graph.needs_fp32:
        weak_types.add("fp16")
    with tempfile.TemporaryDirectory(dir=plan.parent) as folder:
        built = build_plan(
            bundle.read(graph.file),
            bundle.manifest.spec.batch,
            weak_types=sorted(weak_types),
            dla=dla,
            plugins=[_plugin_library(bundle, name, Path(folder)) for name in graph.plugins],
            timing_cache=cache_folder() / "timing" / f"{this_target(find_gpu()).slug}.cache",
            progress=progress,
        )
    plan.write_bytes(built)
    return dla.fell_back if dla else []


def try_out(gpu: Gpu, load_executor: Callable[[], Executor], bundle: Bundle, graph: Graph) -> Trial:
    """Run the self-test, and time a host frame both mapped and copied."""
    spec, self_test = bundle.manifest.spec, SelfTest.read(bundle)
    width, height = spec.frame or _USUAL_FRAME
    sample = [describe(np.full((height, width, 3), recipe.pad, np.uint8)) for recipe in spec.recipes]
    sample = sample or list(stored_sample(spec, self_test.images[0]))
    verdicts, medians = [], {}
    for mapped in (False, True):
        pipeline = CudaPipeline(gpu, load_executor, spec, Options(), mapped=mapped)
        try:
            verdicts.append(self_test.check(spec, graph, pipeline))
            times = pipeline.stage_times(sample, Options(), _TIMED_RUNS)
        finally:
            pipeline.close()
        medians[mapped] = {stage: statistics.median(seconds) for stage, seconds in times.items()}
    fastest = min(medians, key=lambda mapped: medians[mapped]["upload"] + medians[mapped]["preprocess"])
    network_ms = 1000 * min(stages["network"] for stages in medians.values())
    return Trial(verdicts[fastest].error, network_ms, fastest, str(verdicts[fastest]))


def _plugin_library(bundle: Bundle, name: str, folder: Path) -> Path:
    if name != "edgekit":
        content = bundle.read(name)
        (folder / name).write_bytes(content)
        return folder / name
    if library := builtin_library():
        return library
    raise EngineError("edgekit was installed without its plugin library, which needs nvcc and TensorRT's headers")


def main(stage: str, bundle_path: str, graph_number: str, dla_core: str, plan_path: str) -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever native code prints belongs in the log
    logging.basicConfig(level=logging.DEBUG, format="%(message)s")

    def answer(**fields: Any) -> None:
        try:
            answers.write(msgspec.json.encode(fields) + b"\n")
        except BrokenPipeError:  # the parent is gone, and TensorRT would swallow an exception and build on
            os._exit(1)

    try:
        bundle, plan = Bundle.open(bundle_path), Path(plan_path)
        graph, core = bundle.manifest.graphs[int(graph_number)], msgspec.json.decode(dla_core)
        if stage == "build":
            answer(done=build(bundle, graph, core, plan, lambda *step: answer(progress=step)))
        else:
            load = functools.partial(TensorRTExecutor, plan.read_bytes(), bool(graph.plugins), core)
            answer(done=try_out(Gpu(), load, bundle, graph))
    except (EdgekitError, OSError) as error:
        answer(failed=str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
