"""Frames to results through ONNX Runtime."""

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import ModelSpec
from edgekit.errors import EdgekitError, InputError
from edgekit.runtime.batch_thread import Worker
from edgekit.runtime.frames import Frame, host_array, on_a_gpu
from edgekit.runtime.inference import CLOSE_SECONDS, FrameSet, Region, Waiter, batches, check_fits, closed
from edgekit.runtime.locks import Lock
from edgekit.runtime.preprocess import blank_feed, preprocess, without_yuv
from edgekit.runtime.results import result_of
from edgekit.tasks.detection.decode import THRESHOLD_INPUT, raw_threshold
from edgekit.tasks.detection.postprocess import DecodeFunction
from edgekit.tasks.task import CallOptions

Feed = dict[str, NDArray[np.float32]]

_AT_ONCE = 2  # one batch is pre-processed while the network reads the other


class _Network:
    """The session and its input buffers. Work under way holds them, so they are freed when the last of it ends."""

    def __init__(self, session: Session, spec: ModelSpec, decodes: bool) -> None:
        self._session, self._spec, self._decodes = session, spec, decodes
        self._free_feeds: list[Feed] = []

    def fill(self, batch: Sequence[FrameSet]) -> Feed:
        """A feed that `infer` takes back. One that an exception loses is made again."""
        try:
            feed = self._free_feeds.pop()
        except IndexError:
            feed = blank_feed(self._spec.inputs, self._spec.batch)
        for index, sample in enumerate(batch):
            for frame, recipe in zip(sample, self._spec.recipes, strict=False):
                preprocess(frame, recipe, feed[recipe.input][index])
            for frame, tensor in zip(sample, self._spec.tensors, strict=False):
                feed[tensor.input][index] = frame.pixels
        return feed

    def infer(self, feed: Feed, count: int, options: CallOptions) -> list[Tensors]:
        inputs = {name: rows[: self._session.fixed_batch or count] for name, rows in feed.items()}
        if self._spec.head and self._decodes and not options.raw:
            inputs[THRESHOLD_INPUT] = np.array(raw_threshold(self._spec.head, options.conf), np.float32)
        outputs = self._session.run(inputs)
        self._free_feeds.append(feed)
        return [{name: rows[index] for name, rows in outputs.items()} for index in range(count)]


class CpuPipeline:
    failure: EdgekitError | None = None

    def __init__(self, session: Session, spec: ModelSpec, decode: DecodeFunction | None = None) -> None:
        check_fits(spec, session)
        self._spec, self._decode = spec, decode
        self._network: _Network | None = _Network(session, spec, decodes=not decode)
        self._runs = [Lock() for _ in range(_AT_ONCE)]  # each run takes memory, so further threads wait
        self._turns = itertools.cycle(self._runs)
        self._worker = Worker(_AT_ONCE)

    def adopt(self, frame: Any) -> Any:
        if on_a_gpu(frame):
            raise InputError("The frame is in GPU memory, and this model runs on the CPU. Pass a NumPy array.")
        return host_array(frame)

    def run(self, batch: Sequence[FrameSet], options: CallOptions) -> list[Any]:
        for lock in self._runs:
            if outputs := lock.call_if_free(0, self._infer, batch, options):
                return self._results(outputs, batch, options)
        return self._results(next(self._turns).call(self._infer, batch, options), batch, options)

    def submit(self, batch: Sequence[FrameSet], options: CallOptions) -> Waiter:
        self._worker.wait_for_capacity()
        network = self._open_network()
        job = self._worker.submit(functools.partial(self._finish, network, network.fill(batch), batch, options))
        if job is None:
            raise closed(self._spec.task)
        return job.result

    def run_regions(self, sample: FrameSet, regions: Sequence[Region], options: CallOptions) -> list[Any]:
        frames = [without_yuv(frame) for frame in sample]
        crops = [
            [Frame(one.pixels[y : y + height, x : x + width], one.format, width, height) for one in frames]
            for x, y, width, height in regions
        ]
        return [found for batch in batches(crops, self._spec.batch) for found in self.run(batch, options)]

    def stage_times(self, sample: FrameSet, options: CallOptions, runs: int) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {"preprocess": [], "network": [], "postprocess": []}
        for _ in range(runs):
            network, start = self._open_network(), time.perf_counter()
            feed = network.fill([sample])
            filled = time.perf_counter()
            outputs = network.infer(feed, 1, options)[0]
            inferred = time.perf_counter()
            result_of(outputs, self._spec, options, sample[0], self._decode)
            times["postprocess"].append(time.perf_counter() - inferred)
            times["network"].append(inferred - filled)
            times["preprocess"].append(filled - start)
        return times

    def input_buffer(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return np.zeros(shape, np.uint8)

    def close(self) -> None:
        self._network, self.failure = None, closed(self._spec.task)
        deadline = time.monotonic() + CLOSE_SECONDS
        self._worker.stop(CLOSE_SECONDS)
        for lock in self._runs:
            lock.call_if_free(deadline - time.monotonic(), lambda: None)

    def _open_network(self) -> _Network:
        if (network := self._network) is None:
            raise closed(self._spec.task)
        return network

    def _infer(self, batch: Sequence[FrameSet], options: CallOptions) -> list[Tensors]:
        network = self._open_network()
        return network.infer(network.fill(batch), len(batch), options)

    def _finish(self, network: _Network, feed: Feed, batch: Sequence[FrameSet], options: CallOptions) -> list[Any]:
        return self._results(network.infer(feed, len(batch), options), batch, options)

    def _results(self, outputs: list[Tensors], batch: Sequence[FrameSet], options: CallOptions) -> list[Any]:
        return [
            result_of(one, self._spec, options, sample[0], self._decode)
            for one, sample in zip(outputs, batch, strict=True)
        ]
