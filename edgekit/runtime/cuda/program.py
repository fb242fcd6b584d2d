"""The work of one batch on the GPU, and the memory that it uses. Nothing here is safe across threads."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from edgekit.backends.cuda import records
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import Executor, Tensors
from edgekit.bundle import ModelSpec, Recipe
from edgekit.runtime.cuda.staging import Stage, TensorStage
from edgekit.runtime.inference import FrameSet
from edgekit.tasks.dense.cuda_resizing import MapMemory, Resizing
from edgekit.tasks.detection.cuda_detection import Postprocess, ResultMemory
from edgekit.tasks.task import CallOptions

SLOTS = 2  # one batch is staged while the one before it runs

_PREPROCESS_BLOCK = (64, 4)

Step = Callable[[], None]


class Program:
    """A slot's arguments are a Job for each image, then a Source for each input and image."""

    def __init__(
        self, gpu: Gpu, executor: Executor, spec: ModelSpec, options: CallOptions, mapped: bool, decode: bool
    ) -> None:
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
        self._taps = [gpu.memory(spec.batch * Stage.taps_size(recipe)) for recipe in spec.recipes]
        self._stages: list[Sequence[Stage | TensorStage]] = [
            [
                Stage(gpu, recipe, taps.ptr + image * Stage.taps_size(recipe), SLOTS, mapped)
                for recipe, taps in zip(spec.recipes, self._taps, strict=True)
            ]
            or [TensorStage(gpu, executor.inputs[one.input], self._pointers[one.input], image) for one in spec.tensors]
            for image in range(spec.batch)
        ]
        self._postprocess: Postprocess | Resizing | None = None
        self.results: list[list[Any]] = []  # by slot and image, of the kind that the post-processing fills
        if spec.maps:
            self._postprocess = Resizing(gpu, spec, executor.outputs, self._pointers, self._arguments.ptr)
            self.results = [[MapMemory(gpu, spec.maps) for _ in range(spec.batch)] for _ in range(SLOTS)]
        elif decode:
            self._postprocess = Postprocess(gpu, spec, options, executor.outputs, self._pointers, self._arguments.ptr)
            room, gathering = self._postprocess.room, self._postprocess.gathering
            self.results = [[ResultMemory(gpu, room, gathering) for _ in range(spec.batch)] for _ in range(SLOTS)]
        self._networks: dict[int, Callable[[int], None]] = {}
        self._graphs: dict[int, Step] = {}
        self.graph(1)

    def stage(self, batch: Sequence[FrameSet], options: CallOptions) -> None:
        """Fill the next slot, which must be idle."""
        slot, ring = self.next_slot, self._ring.data
        start = slot * self._slot_size
        for image, sample in enumerate(batch):
            for index, stage in enumerate(self._stages[image]):
                source = stage.put(sample[index], slot)
                records.SOURCE.pack_into(ring, start + self._source_offset(index, image), *source)
            if self._postprocess:
                job = self._postprocess.job(sample[0], options, self.results[slot][image])
                records.JOB.pack_into(ring, start + image * records.JOB.size, *job)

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
        if count not in self._graphs:
            steps = list(self.steps(count).values())

            def enqueue() -> None:
                for step in steps:
                    step()

            self._graphs[count] = self.captured(enqueue)
        return self._graphs[count]

    def captured(self, enqueue: Step) -> Step:
        return self._gpu.capture(enqueue) if self._executor.capturable else enqueue

    def steps(self, count: int) -> dict[str, Step]:
        """Each stage's launches for a batch of this size. They hold no reference to this object."""
        gpu, network, postprocess = self._gpu, self._network(self._executor.fixed_batch or count), self._postprocess
        fetch = (np.uint64(self._ring.ctypes.data), np.int32(SLOTS), np.int32(self._slot_size // 8))
        targets = np.uint64(self._device_slot.ptr), np.uint64(self._arguments.ptr)
        inputs = [self._input(index, recipe) for index, recipe in enumerate(self._spec.recipes)]

        def preprocess() -> None:
            gpu.launch("fetch_arguments", (1,), (64,), *fetch, *targets)
            for one in inputs:
                grid = math.ceil(one["width"] / _PREPROCESS_BLOCK[0]), math.ceil(one["height"] / _PREPROCESS_BLOCK[1])
                gpu.launch("preprocess", (*grid, count), _PREPROCESS_BLOCK, one)

        steps: dict[str, Step] = {"preprocess": preprocess, "network": lambda: network(gpu.stream)}
        if postprocess:
            steps["postprocess"] = lambda: postprocess.enqueue(count)
        return steps

    def read_outputs(self, count: int, on_gpu: bool = False) -> list[Tensors]:
        """The network's own outputs, once the stream is done."""
        outputs = {}
        for name, (shape, dtype) in self._executor.outputs.items():
            if on_gpu:
                outputs[name], address = self._gpu.array((count, *shape), dtype)
            else:
                outputs[name] = np.empty((count, *shape), dtype)
                address = outputs[name].ctypes.data
            self._gpu.copy(address, self._pointers[name], outputs[name].nbytes)
        self._gpu.synchronize()
        return [{name: tensor[image] for name, tensor in outputs.items()} for image in range(count)]

    def _network(self, batch: int) -> Callable[[int], None]:
        if batch not in self._networks:
            enqueue = self._executor.bind(batch, self._pointers)
            enqueue(self._gpu.stream)  # a first run sets things up, which a capture does not allow
            self._gpu.synchronize()
            self._networks[batch] = enqueue
        return self._networks[batch]

    def _source_offset(self, index: int, image: int) -> int:
        return self._spec.batch * (records.JOB.size + index * records.SOURCE.size) + image * records.SOURCE.size

    def _input(self, index: int, recipe: Recipe) -> Any:
        gain, bias = zip(*(recipe.gain_and_bias * 3)[:3], strict=True)
        return records.record(
            records.INPUT,
            tensor=self._pointers[recipe.input],
            sources=self._arguments.ptr + self._source_offset(index, 0),
            taps=self._taps[index].ptr,
            width=recipe.width,
            height=recipe.height,
            color=records.COLORS.index(recipe.color),
            channels_last=recipe.layout == "nhwc",
            half=records.is_half(self._executor.inputs[recipe.input].dtype),
            pad=recipe.pad,
            gain=gain,
            bias=bias,
        )
