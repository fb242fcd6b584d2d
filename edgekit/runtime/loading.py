"""Choosing where a bundle runs. Nothing falls back: a GPU that cannot be used is an error."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from edgekit.backends.onnx_runtime import OfflineCoresError, Session
from edgekit.bundle import Bundle, GraphVariant, with_one_version
from edgekit.bundle.reader import ManifestChangedError, damaged
from edgekit.compare.selftest import SelfTest
from edgekit.device import GpuModel, find_gpu
from edgekit.errors import EngineError, InputError
from edgekit.runtime.cpu_pipeline import CpuPipeline
from edgekit.runtime.inference import Pipeline, check_fits
from edgekit.runtime.verification import Check, Verdict, run_self_test
from edgekit.tasks.detection.postprocess import DecodeFunction
from edgekit.tasks.task import CallOptions

if TYPE_CHECKING:
    from edgekit.backends.tensorrt.engine_cache import EngineRecord


class Loaded(NamedTuple):
    device: str  # "cpu", "cuda" or "dla:N"
    graph: GraphVariant
    pipeline: Pipeline
    record: "EngineRecord | None" = None  # the engine's; None on the CPU
    custom_decode: bool = False


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Where an edit made the manifest contradict the network, the refusal quotes both."""
    try:
        return Bundle.open(path)
    except ManifestChangedError as error:
        with suppress(OfflineCoresError):
            check_fits(error.bundle.manifest.spec, Session(error.bundle.read(cpu_graph(error.bundle).file)))
        raise


def load(
    bundle: Bundle, device: str, options: CallOptions, build: bool, decode: DecodeFunction | None = None
) -> Loaded:
    known = re.fullmatch(r"auto|cpu|cuda|dla:(\d)", str(device))
    if not known:
        raise InputError(f"The device {device!r} is not known. Use auto, cpu, cuda, or a DLA core such as dla:0.")
    if device != "cpu" and (gpu := find_gpu()):
        return _on_gpu(bundle, gpu, int(known[1]) if known[1] else None, options, build, decode)
    if device not in ("auto", "cpu"):
        raise EngineError("There is no NVIDIA GPU here, or no driver for it. Use the device 'auto' or 'cpu'.")
    graph = cpu_graph(bundle)
    pipeline = CpuPipeline(Session(bundle.read(graph.file)), bundle.manifest.spec, decode)
    return Loaded("cpu", graph, pipeline, custom_decode=bool(decode))


def verify(
    source: str | os.PathLike[str] | Bundle, device: str = "auto", allow_fallback: bool = False
) -> tuple[Loaded, Verdict]:
    """Check every file, and self-test what a Detector would load. Returns that, closed, and the verdict."""

    def verify_version(bundle: Bundle) -> tuple[Loaded, Verdict]:
        bundle.check_files()
        loaded = load(bundle, device, CallOptions(), build=False)
        try:
            verdict = _verdict(bundle, loaded)
        finally:
            loaded.pipeline.close()
        if loaded.record and loaded.record.fallback and not allow_fallback:
            text = f"the engine is a fallback, built from {loaded.graph.file}"
            verdict = replace(verdict, checks=(*verdict.checks, Check("fallback", False, text)))
        return loaded, verdict

    return with_one_version(source, verify_version)


def self_test(bundle: Bundle, loaded: Loaded) -> None:
    """Raise VerificationError unless what is loaded passes the bundle's self-test."""
    _verdict(bundle, loaded).require()


def _verdict(bundle: Bundle, loaded: Loaded) -> Verdict:
    spec, detect = bundle.manifest.spec, not loaded.custom_decode
    return run_self_test(SelfTest.read(bundle), spec, loaded.graph, loaded.pipeline, detect)


def cpu_graph(bundle: Bundle) -> GraphVariant:
    for graph in bundle.manifest.graphs:
        if graph.cpu:
            return graph
    raise damaged(bundle.path, "it lists no graph for the CPU")


def _on_gpu(
    bundle: Bundle, gpu: GpuModel, dla: int | None, options: CallOptions, build: bool, decode: DecodeFunction | None
) -> Loaded:
    from edgekit.backends.cuda.gpu import Gpu
    from edgekit.runtime.build import load_executor, usable_engine
    from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline

    engine, device = usable_engine(bundle, gpu, build, dla), Gpu()
    record = engine.record
    mapped = bool(record.trial and record.trial.mapped_input)
    pipeline = CudaPipeline(
        device, lambda: load_executor(device, engine), bundle.manifest.spec, options, decode, mapped
    )
    return Loaded("cuda" if dla is None else f"dla:{dla}", record.graph, pipeline, record, bool(decode))
