"""Building a graph and running its engine in this process, with edgekit's own builder and executor."""

import numpy as np

from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.execution import TensorRTExecutor


def engine_outputs(model, feed, **options):
    batch, gpu = len(next(iter(feed.values()))), Gpu()
    executor = TensorRTExecutor(gpu, build_plan(model.SerializeToString(), batch, **options), "plugins" in options)
    arrays = {name: np.ascontiguousarray(feed[name], dtype) for name, (_, dtype) in executor.inputs.items()}
    outputs = {name: np.empty((batch, *shape), dtype) for name, (shape, dtype) in executor.outputs.items()}
    memory = {name: gpu.memory(array.nbytes) for name, array in (arrays | outputs).items()}
    for name, array in arrays.items():
        gpu.copy(memory[name].ptr, array.ctypes.data, array.nbytes)
    enqueue = executor.bind(batch, {name: block.ptr for name, block in memory.items()})
    enqueue(gpu.stream)
    for name, array in outputs.items():
        gpu.copy(array.ctypes.data, memory[name].ptr, array.nbytes)
    return outputs
