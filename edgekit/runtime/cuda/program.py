"""The work of one batch on the GPU, and the memory that it uses. Nothing here is safe across threads."""

import math
from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from edgekit.backends.cuda import records
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import Executor, Tensors
from edgekit.bundle import ModelInput, Recipe
from edgekit.runtime.cuda.staging import FrameStager, SourceFields, TensorStager
from edgekit.runtime.frames import frame_size
from edgekit.runtime.inference import Batch
from edgekit.tasks.task import CallOptions, GpuBuffers, Result, Task

SLOTS = 2  # one batch is staged while the one before it runs

_PREPROCESS_BLOCK = (64, 4)

Step = Callable[[], None]


class Program(Generic[Result]):
    """The buffers and CUDA graphs of one model: preprocessing, the network and the task's CUDA stage.

    A graph's arguments are frozen, so each launch fetches its own from the next slot of a ring in pinned memory.
    A slot holds a `Job` struct for each sample, then a `Source` struct for each input and sample.
    """

    def __init__(self, gpu: Gpu, executor: Executor, task: Task[Result], options: CallOptions, mapped: bool) -> None:
        spec = task.spec
        self._gpu, self._executor, self._spec = gpu, executor, spec
        self._tensors = {
            name: gpu.memory(spec.batch * math.prod(shape) * dtype.itemsize)
            for name, (shape, dtype) in (executor.inputs | executor.outputs).items()
        }
        self._pointers = {name: memory.ptr for name, memory in self._tensors.items()}
        self._slot_size = self._source_offset(len(spec.inputs), 0)
        self._ring = gpu.mapped(SLOTS * self._slot_size)
        self._ring.fill(0)
        self._arguments, self._device_slot = gpu.memory(self._slot_size), gpu.memory(4)
        self.next_slot, self._slots_agree = 0, True
        self._taps = {recipe.input: gpu.memory(spec.batch * FrameStager.taps_size(recipe)) for recipe in spec.recipes}
        self._uploaders = [[self._uploader(one, row, mapped) for one in spec.inputs] for row in range(spec.batch)]
        stage = task.cuda_stage(gpu, GpuBuffers(executor.outputs, self._pointers, self._arguments.ptr), options)
        self._postprocess = stage
        # By slot and sample. There are none where the task has no CUDA stage.
        self.results = [[stage.new_buffer() for _ in range(spec.batch)] for _ in range(SLOTS)] if stage else []
        self._networks: dict[int, Callable[[int], None]] = {}
        self._graphs: dict[int, Step] = {}
        self.graph(1)

    def fill_slot(self, batch: Batch, options: CallOptions | None) -> None:
        """Fill the next slot, which must be idle. With no options, only the network's outputs will be read."""
        slot, ring = self.next_slot, self._ring.data
        start = slot * self._slot_size
        for row, sample in enumerate(batch):
            for index, put in enumerate(self._uploaders[row]):
                records.SOURCE.pack_into(ring, start + self._source_offset(index, row), *put(sample[index], slot))
            if self.results:
                job = self.results[slot][row].prepare(frame_size(sample), options)
                records.JOB.pack_into(ring, start + row * records.JOB.size, *job)

    def launch(self, work: Step) -> None:
        """Run work that begins with the first of `steps`, and so uses up a slot."""
        if not self._slots_agree:  # the last launch failed or was interrupted, so the GPU may have counted it or not
            slot = np.array(self.next_slot, np.int32)
            self._gpu.copy(self._device_slot.ptr, slot.ctypes.data, slot.nbytes)
        self._slots_agree = False
        work()
        self.next_slot = (self.next_slot + 1) % SLOTS
        self._slots_agree = True

    def graph(self, count: int) -> Step:
        """Return the launch of all the steps for a batch of this size, which is captured on first use."""
        if count not in self._graphs:
            steps = list(self.steps(count).values())

            def enqueue() -> None:
                for step in steps:
                    step()

            self._graphs[count] = self.captured(enqueue)
        return self._graphs[count]

    def captured(self, enqueue: Step) -> Step:
        """Capture the work as a CUDA graph, if the network allows that."""
        return self._gpu.capture(enqueue) if self._executor.capturable else enqueue

    def steps(self, count: int) -> dict[str, Step]:
        """Return each stage's launches for a batch of this size. They hold no reference to this object."""
        gpu, network, postprocess = self._gpu, self._network(self._executor.fixed_batch or count), self._postprocess
        fetch = (np.uint64(self._ring.ctypes.data), np.int32(SLOTS), np.int32(self._slot_size // 8))
        targets = np.uint64(self._device_slot.ptr), np.uint64(self._arguments.ptr)
        inputs = [self._input(index, one) for index, one in enumerate(self._spec.inputs) if isinstance(one, Recipe)]

        def preprocess() -> None:
            gpu.launch("fetch_arguments", (1,), (64,), *fetch, *targets)
            for one in inputs:
                grid = math.ceil(one["width"] / _PREPROCESS_BLOCK[0]), math.ceil(one["height"] / _PREPROCESS_BLOCK[1])
                gpu.launch("preprocess", (*grid, count), _PREPROCESS_BLOCK, one)

        steps: dict[str, Step] = {"preprocess": preprocess, "network": lambda: network(gpu.stream)}
        if postprocess:
            steps["postprocess"] = lambda: postprocess.enqueue(count)
        return steps

    def read_outputs(self, count: int, on_gpu: bool) -> list[Tensors]:
        """Copy the network's outputs to new NumPy or CuPy arrays, and wait for the stream."""
        outputs = {}
        for name, (shape, dtype) in self._executor.outputs.items():
            if on_gpu:
                outputs[name], address = self._gpu.array((count, *shape), dtype)
            else:
                outputs[name] = np.empty((count, *shape), dtype)
                address = outputs[name].ctypes.data
            self._gpu.copy(address, self._pointers[name], outputs[name].nbytes)
        self._gpu.synchronize()
        return [{name: tensor[row] for name, tensor in outputs.items()} for row in range(count)]

    def _uploader(self, one: ModelInput, row: int, mapped: bool) -> Callable[[Any, int], SourceFields]:
        if isinstance(one, Recipe):
            taps = self._taps[one.input].ptr + row * FrameStager.taps_size(one)
            return FrameStager(self._gpu, one, taps, SLOTS, mapped).put
        return TensorStager(self._gpu, self._executor.inputs[one.input], self._pointers[one.input], row, SLOTS).put

    def _network(self, batch: int) -> Callable[[int], None]:
        if batch not in self._networks:
            enqueue = self._executor.bind(batch, self._pointers)
            enqueue(self._gpu.stream)  # a first run sets things up, which a capture does not allow
            self._gpu.synchronize()
            self._networks[batch] = enqueue
        return self._networks[batch]

    def _source_offset(self, index: int, row: int) -> int:
        return self._spec.batch * (records.JOB.size + index * records.SOURCE.size) + row * records.SOURCE.size

    def _input(self, index: int, recipe: Recipe) -> np.void:
        gain, bias = zip(*(recipe.gain_and_bias * 3)[:3], strict=True)
        return records.record(
            records.INPUT,
            tensor=self._pointers[recipe.input],
            sources=self._arguments.ptr + self._source_offset(index, 0),
            taps=self._taps[recipe.input].ptr,
            width=recipe.width,
            height=recipe.height,
            color=records.COLORS.index(recipe.color),
            channels_last=recipe.layout == "nhwc",
            half=records.is_half(self._executor.inputs[recipe.input].dtype),
            pad=recipe.pad,
            gain=gain,
            bias=bias,
        )
