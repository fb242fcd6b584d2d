"""Running a graph on the CPU, through ONNX Runtime."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors, TensorType
from edgekit.backends.offline_cores import check_onnxruntime, has_offline_cores
from edgekit.errors import InferenceError

_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_FATAL_ONLY = 4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # newer versions would upload usage events
    check_onnxruntime()
    import onnxruntime

    return onnxruntime


class Session:
    """A loaded graph. A free axis has the size -1. `optimize=False` runs it node by node, just as it is written."""

    def __init__(self, model: bytes, *, optimize: bool = True) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if (threads := os.environ.get("EDGEKIT_THREADS", "")).isdecimal():
            options.intra_op_num_threads = int(threads)
        elif usable_cores() < (os.cpu_count() or 1) or has_offline_cores():
            # Left to itself, ONNX Runtime ties its threads to cores that this process cannot use.
            options.intra_op_num_threads = usable_cores()
        # Workers that spin between runs take the cores from pre-processing and from the application.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Fused integer kernels saturate on some processors; unfused Q/DQ gives the same numbers everywhere.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise InferenceError(f"ONNX Runtime cannot load the graph: {error}") from None
        # The session keeps the whole file, only to load it again on another provider if this one fails.
        self._session.disable_fallback()
        self._session._model_bytes = None
        self.inputs = {tensor.name: _type_of(tensor) for tensor in self._session.get_inputs()}
        self.outputs = {tensor.name: _type_of(tensor) for tensor in self._session.get_outputs()}
        self._optional = [tensor.name for tensor in self._session.get_overridable_initializers()]
        batch = next((tensor.shape[0] for tensor in self._session.get_inputs() if tensor.shape), None)
        self.fixed_batch = batch if isinstance(batch, int) else None

    def run(self, feed: Tensors) -> dict[str, NDArray[Any]]:
        """Every output by name. Inputs are cast to the types that the graph takes."""
        typed = {name: feed[name].astype(tensor.dtype, copy=False) for name, tensor in self.inputs.items()}
        typed |= {name: feed[name] for name in self._optional if name in feed}
        try:
            return dict(zip(self.outputs, self._session.run(None, typed), strict=True))
        except Exception as error:
            raise InferenceError(f"ONNX Runtime cannot run the graph: {error}") from None


def _type_of(tensor: Any) -> TensorType:
    name = _DTYPES.get(tensor.type, tensor.type.removeprefix("tensor(").removesuffix(")"))
    dtype = np.dtype(name if name in np.sctypeDict else object)
    return TensorType(tuple(size if isinstance(size, int) else -1 for size in (tensor.shape or ())[1:]), dtype)
