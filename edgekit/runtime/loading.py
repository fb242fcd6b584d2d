"""Choosing where a bundle runs. Nothing falls back: a GPU that cannot be used is an error."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from edgekit.backends.cpu import Session
from edgekit.backends.offline_cores import OfflineCoresError
from edgekit.bundle import Bundle, Graph, with_one_version
from edgekit.bundle.reader import ManifestChangedError, damaged
from edgekit.device import GpuModel, find_gpu
from edgekit.errors import EngineError, InputError
from edgekit.runtime.cpu.pipeline import CpuPipeline
from edgekit.runtime.cpu.postprocess import DecodeFunction
from edgekit.runtime.options import Options
from edgekit.runtime.pipeline import Pipeline, check_fits
from edgekit.runtime.selftest import SelfTest
from edgekit.runtime.verification import Check, Verdict, run_self_test

if TYPE_CHECKING:
    from edgekit.runtime.engines.store import Record


class Loaded(NamedTuple):
    device: str  # "cpu", "cuda" or "dla:N"
    graph: Graph
    pipeline: Pipeline
    record: "Record | None" = None  # the engine's; None on the CPU
    custom_decode: bool = False


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Where an edit made the manifest contradict the network, the refusal quotes both."""
    try:
        return Bundle.open(path)
    except ManifestChangedError as error:
        with suppress(OfflineCoresError):
            check_fits(error.bundle.manifest.spec, Session(error.bundle.read(cpu_graph(error.bundle).file)))
        raise


def load(bundle: Bundle, device: str, options: Options, build: bool, decode: DecodeFunction | None = None) -> Loaded:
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
        loaded = load(bundle, device, Options(), build=False)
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


def cpu_graph(bundle: Bundle) -> Graph:
    for graph in bundle.manifest.graphs:
        if graph.cpu:
            return graph
    raise damaged(bundle.path, "it lists no graph for the CPU")


def _on_gpu(
    bundle: Bundle, gpu: GpuModel, dla: int | None, options: Options, build: bool, decode: DecodeFunction | None
) -> Loaded:
    from edgekit.runtime.cuda.gpu import Gpu
    from edgekit.runtime.cuda.pipeline import CudaPipeline
    from edgekit.runtime.engines import load_executor, usable_engine

    engine, device = usable_engine(bundle, gpu, build, dla), Gpu()
    record = engine.record
    mapped = bool(record.trial and record.trial.mapped_input)
    pipeline = CudaPipeline(
        device, lambda: load_executor(device, engine), bundle.manifest.spec, options, decode, mapped
    )
    return Loaded("cuda" if dla is None else f"dla:{dla}", record.graph, pipeline, record, bool(decode))
