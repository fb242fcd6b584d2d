"""Keeping a conversion's peak memory down, by returning what it no longer uses to the system."""

import ctypes
import gc
import sys

import onnx_ir as ir

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session

# A collection takes time, so it is skipped for a model whose weights are smaller than these.
_LEAST_BYTES_AFTER_A_STEP = 4 << 20
_LEAST_BYTES_BEFORE_LOADING = 32 << 20


def reclaim(model_bytes: int = _LEAST_BYTES_AFTER_A_STEP) -> None:
    """Free the graphs that are no longer used. An onnx-ir graph has cycles, so only a collection does that."""
    if model_bytes >= _LEAST_BYTES_AFTER_A_STEP:
        gc.collect()
        trim_heap()


def trim_heap() -> None:
    """Return freed memory to the system. Otherwise glibc keeps most blocks of under 32 MB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def open_session(model: ir.Model, *, optimize: bool) -> Session:
    """Load a model in ONNX Runtime. That takes up to three times the model's size, of which the session keeps one."""
    if graphs.weight_bytes(model) < _LEAST_BYTES_BEFORE_LOADING:
        return Session(graphs.serialize(model), optimize=optimize)
    reclaim()
    content = graphs.serialize(model)
    trim_heap()
    session = Session(content, optimize=optimize)
    trim_heap()
    return session
