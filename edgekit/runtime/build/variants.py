"""Which graph variants a machine tries, and whether an engine is a fallback."""

from dataclasses import replace
from itertools import takewhile

from edgekit.backends.plugins import BUILT_IN, builtin_library
from edgekit.backends.tensorrt.engine_cache import EngineRecord, Target
from edgekit.backends.tensorrt.library import load_tensorrt
from edgekit.backends.tensorrt.plugin_layers import BODIES_TAKEN, PLUGINS_BEFORE_FUNCTIONS
from edgekit.bundle import Bundle, GraphVariant
from edgekit.errors import EngineError

_NO_LIBRARY = (
    "edgekit was installed without its plugin library, so the nonstandard layers run as standard operators, which is"
    " slower. `edgekit doctor` says how to build it."
)


def graphs_for(bundle: Bundle, target: Target) -> list[GraphVariant]:
    """The preferred one first."""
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


def has_libraries(graph: GraphVariant) -> bool:
    return BUILT_IN not in graph.plugins or builtin_library() is not None


def runs_bodies(record: EngineRecord) -> bool:
    """True of the first release's plugin engines on JetPack 6, which hold no plugin."""
    unconfirmed = bool(record.graph.plugins) and not record.plugin_layers
    return unconfirmed and load_tensorrt().version < PLUGINS_BEFORE_FUNCTIONS


def reviewed(bundle: Bundle, record: EngineRecord) -> EngineRecord:
    """The record, with every variant accounted for that this machine would now try before the engine's own.

    The plugin library is optional. Without it a plugin-free engine is no fallback; it becomes one once that is there.
    """
    preferred = list(takewhile(lambda graph: graph != record.graph, graphs_for(bundle, record.target)))
    fallback = list(record.fallback)
    for graph in filter(has_libraries, preferred):
        if not any(reason.startswith(f"{graph.file} ") for reason in record.fallback):
            fallback.append(f"{graph.file} is preferred, and failed or could not be tried when this engine was built.")
    if runs_bodies(record):
        fallback.append(f"{record.graph.file} runs no plugin: {BODIES_TAKEN}.")
    lacks_library = not all(map(has_libraries, preferred))
    return replace(record, fallback=tuple(fallback), warnings=(*[_NO_LIBRARY] * lacks_library, *record.warnings))


def build_command(dla: int | None) -> str:
    return "edgekit build" if dla is None else f"edgekit build --dla {dla}"


def fallback_notice(bundle: Bundle, record: EngineRecord) -> str:
    """What runs in place of the preferred variant, and the way back."""
    return (
        f"The engine of {bundle.path} is a fallback: it runs {record.graph.file} ({record.graph.precision.upper()})."
        f" Run `{build_command(record.target.dla)}` to try the preferred variant again."
    )
