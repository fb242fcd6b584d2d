"""Running a TensorRT plan."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import TensorType
from edgekit.backends.tensorrt.library import load_tensorrt


class TensorRTExecutor:
    """A loaded engine. Its contexts share one block of activation memory, so their runs must all be on one stream."""

    def __init__(self, gpu: Gpu, plan: bytes, has_plugins: bool = False, dla: int | None = None) -> None:
        self._stream = gpu.stream
        self._tensorrt = tensorrt = load_tensorrt()
        trt = tensorrt.api
        tensorrt.errors.clear()
        self._runtime = runtime = trt.Runtime(tensorrt.logger)
        if has_plugins:
            runtime.engine_host_code_allowed = True
        if dla is not None:
            runtime.DLA_core = dla
        self.capturable = dla is None
        self._engine = engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise tensorrt.failure("load the engine")
        self._activations = gpu.memory(max(engine.device_memory_size_v2, 1))
        self.inputs: dict[str, TensorType] = {}
        self.outputs: dict[str, TensorType] = {}
        for index in range(engine.num_io_tensors):
            name = engine.get_tensor_name(index)
            tensors = self.inputs if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else self.outputs
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            tensors[name] = TensorType(tuple(engine.get_tensor_shape(name))[1:], dtype)
        first = next(iter(self.inputs))
        batch = engine.get_tensor_shape(first)[0]
        self.fixed_batch: int | None = batch
        self._profiles: list[list[int]] = []  # the least, the tuned and the largest batch of each
        if batch < 0:
            shapes = (
                engine.get_tensor_profile_shape(first, index) for index in range(engine.num_optimization_profiles)
            )
            self._profiles = [[shape[0] for shape in three] for three in shapes]
            least, _, most = self._profiles[0]
            self.fixed_batch = most if least == most else None
            self._resolve_output_shapes()

    def missing_layers(self, names: Iterable[str]) -> list[str]:
        """Return those of these layers that the engine inspector does not list.

        The inspector's word for a plugin's type differs between versions, so a layer is found by name or metadata.
        """
        trt, inspector = self._tensorrt.api, self._engine.create_engine_inspector()
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        listed = json.loads(text, strict=False)["Layers"]  # control characters separate fused layers' metadata
        computing = [entry for entry in listed if entry.get("LayerType") not in ("Reformat", "NoOp")]

        def is_listed(name: str) -> bool:
            numbered = re.compile(rf"{re.escape(name)}(_myl\d+_\d+)?( \[profile \d+\])?")
            return any(
                numbered.fullmatch(entry["Name"]) or f"[ONNX Layer: {name}]" in entry.get("Metadata", "")
                for entry in computing
            )

        return [name for name in names if not is_listed(name)]

    def bind(self, batch: int, pointers: Mapping[str, int]) -> Callable[[int], None]:
        """Tie every tensor to device memory, in a new context, since a captured CUDA graph freezes its context."""
        context = self._context(batch)
        if not all(context.set_tensor_address(name, pointer) for name, pointer in pointers.items()):
            raise self._tensorrt.failure("bind the engine's tensors")

        def enqueue(stream: int) -> None:
            if not context.execute_async_v3(stream):
                raise self._tensorrt.failure("run the engine")

        return enqueue

    def _context(self, batch: int) -> Any:
        trt, engine = self._tensorrt.api, self._engine
        context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise self._tensorrt.failure("make an execution context, for which memory may be short")
        if profile := self._profile_for(batch):
            context.set_optimization_profile_async(profile, self._stream)  # it raises if it fails
        context.set_device_memory(self._activations.ptr, engine.device_memory_size_v2)
        for name, tensor in self.inputs.items():
            if self._profiles and not context.set_input_shape(name, (batch, *tensor.shape)):
                raise self._tensorrt.failure(f"take a batch of {batch}")
        return context

    def _profile_for(self, batch: int) -> int:
        """Return the profile that is tuned for this size, or else the first, which takes every size."""
        return next((index for index, (_, tuned, _) in enumerate(self._profiles) if tuned == batch), 0)

    def _resolve_output_shapes(self) -> None:
        """Ask a context for output sizes that the engine leaves unknown, as after a reshape with a free batch."""
        if any(size < 0 for tensor in self.outputs.values() for size in tensor.shape):
            context = self._context(self.fixed_batch or 1)
            for name, tensor in self.outputs.items():
                self.outputs[name] = tensor._replace(shape=tuple(context.get_tensor_shape(name))[1:])
