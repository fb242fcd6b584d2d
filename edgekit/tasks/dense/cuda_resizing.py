"""Dense outputs on the GPU: the resizing kernel's arguments, and the memory that it fills."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np

from edgekit.backends.cuda import records
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import TensorType
from edgekit.bundle import Map, ModelSpec
from edgekit.bundle.spec import MapKind
from edgekit.runtime.frames import Frame
from edgekit.tasks.detection.decode import not_finite
from edgekit.tasks.task import CallOptions

_BLOCKS, _THREADS = 540, 256


class MapMemory:
    """Where one image's maps go: an enhanced image to a new array on the GPU, and all else to host memory."""

    def __init__(self, gpu: Gpu, maps: Sequence[Map]) -> None:
        self._gpu, self._maps = gpu, maps
        self._header = gpu.mapped(records.RESULT.size + 8 * len(maps))
        self.address: int = self._header.ctypes.data
        self._pinned = [np.empty(0, np.uint8)] * len(maps)
        self._targets: list[Any] = []

    def prepare(self, frame: Frame) -> None:
        self._header.fill(0)
        addresses, self._targets = self._header[records.RESULT.size :].view(np.uint64), []
        for index, one in enumerate(self._maps):
            shape, dtype = one.result(frame.width, frame.height)
            if one.kind == "image":
                target, addresses[index] = self._gpu.array(shape, dtype)
            else:
                size = math.prod(shape) * dtype.itemsize
                if len(self._pinned[index]) < size:
                    self._pinned[index] = self._gpu.mapped(size)
                target = self._pinned[index][:size].view(dtype).reshape(shape)
                addresses[index] = target.ctypes.data
            self._targets.append(target)

    def read(self, names: tuple[str, ...], frame: Frame) -> list[Any]:
        """Changes nothing, so that a read which Ctrl-C cut short can be done again."""
        if records.RESULT.unpack_from(self._header.data)[2]:
            raise not_finite()
        targets = zip(self._maps, self._targets, strict=True)
        return [array if one.kind == "image" else array.copy() for one, array in targets]


class Resizing:
    """One launch for each map."""

    def __init__(
        self,
        gpu: Gpu,
        spec: ModelSpec,
        outputs: Mapping[str, TensorType],
        pointers: Mapping[str, int],
        jobs_address: int,
    ) -> None:
        self._gpu, self._recipe = gpu, spec.recipes[0]
        self._arguments = [
            records.record(
                records.DENSE_MAP,
                jobs=jobs_address,
                tensor=pointers[one.output],
                index=index,
                kind=get_args(MapKind).index(one.kind),
                half=records.is_half(outputs[one.output].dtype),
                logits=one.logits,
                rgb=one.rgb,
                enlargement=one.enlargement,
                channels=one.channels,
                columns=one.width,
                rows=one.height,
                cell_stride=one.channels if one.channels_last else 1,
                channel_stride=1 if one.channels_last else one.width * one.height,
                input_width=self._recipe.width,
                input_height=self._recipe.height,
                gain=(*one.gain, 0, 0, 0)[:3],
                bias=(*one.bias, 0, 0, 0)[:3],
            )
            for index, one in enumerate(spec.maps)
        ]

    def job(self, frame: Frame, options: CallOptions, result: MapMemory) -> tuple[Any, ...]:
        """The fields of one image's Job. Where raw outputs are wanted, its frame has no rows."""
        if options.raw:
            return (0,) * 12
        result.prepare(frame)
        left, top, width, height = self._recipe.place(frame.width, frame.height)
        back = left, top, frame.width / width, frame.height / height, frame.width, frame.height
        return result.address, *back, 0, 0, 0, 0, 0

    def enqueue(self, count: int) -> None:
        for argument in self._arguments:
            self._gpu.launch("resize_map", (_BLOCKS, count), (_THREADS,), argument)
