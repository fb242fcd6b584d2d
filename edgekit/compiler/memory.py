"""Keeping a conversion's peak memory down, by returning what it no longer uses to the system."""

import ctypes
import gc
import sys

from edgekit.backends.onnx_runtime import Session

# Below these sizes, a model leaves too little behind to be worth the time: after a step, and each time that it loads.
_SMALL_BYTES, _LARGE_BYTES = 4 << 20, 32 << 20


def reclaim(model_bytes: int = _LARGE_BYTES) -> None:
    """Free the graphs that are no longer used. An onnx-ir graph has cycles, so only a collection does that."""
    if model_bytes >= _SMALL_BYTES:
        gc.collect()
        trim_heap()


def trim_heap() -> None:
    """glibc keeps most of what is freed in blocks of under 32 MB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def open_session(model: bytes, *, optimize: bool = True) -> Session:
    """Loading takes up to three times the model's size, of which the session keeps one."""
    if len(model) < _LARGE_BYTES:
        return Session(model, optimize=optimize)
    reclaim()
    session = Session(model, optimize=optimize)
    trim_heap()
    return session
