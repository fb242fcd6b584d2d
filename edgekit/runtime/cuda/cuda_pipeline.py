"""Frames to results on a GPU: one graph launch and one wait a batch, from any thread."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.cuda.device_arrays import device_array
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import Executor, Tensors
from edgekit.bundle import ModelSpec
from edgekit.errors import DeviceLostError, EdgekitError, InferenceError
from edgekit.runtime.cuda.program import SLOTS, Program
from edgekit.runtime.cuda.staging import Upload, new_input_buffer
from edgekit.runtime.frames import host_array, on_a_gpu
from edgekit.runtime.inference import CLOSE_SECONDS, FrameSet, Region, Waiter, batches, check_fits, closed
from edgekit.runtime.locks import Lock
from edgekit.runtime.results import result_of
from edgekit.tasks.detection.postprocess import DecodeFunction
from edgekit.tasks.task import CallOptions

Result = TypeVar("Result")


@dataclass(slots=True)
class PendingBatch:
    """A batch that the GPU has been given."""

    slot: int
    batch: Sequence[FrameSet]  # keeps frames alive that are read in place
    outcome: list[Any] | EdgekitError | None = None


class CudaPipeline:
    """`options` fix what the memory is sized for; a call cannot turn on `multi_label` or raise `max_det`."""

    def __init__(
        self,
        gpu: Gpu,
        load_executor: Callable[[], Executor],
        spec: ModelSpec,
        options: CallOptions,
        decode: DecodeFunction | None = None,
        mapped: bool = False,
    ) -> None:
        self._gpu, self._spec, self._decode = gpu, spec, decode
        self.failure: EdgekitError | None = None
        self._lock, self._uploading = Lock(), Lock()
        self._waiting = [Lock() for _ in range(SLOTS)]
        self._closed = False
        self._uploads = [Upload(gpu) for _ in spec.recipes]
        self._flights: list[PendingBatch | None] = [None] * SLOTS
        self._program: Program | None = None
        self._locked(self._load, load_executor, options, mapped)

    def adopt(self, frame: Any) -> Any:
        if not on_a_gpu(frame):
            return host_array(frame)
        self._gpu.finish_foreign_work()
        return device_array(frame)

    def run(self, batch: Sequence[FrameSet], options: CallOptions) -> list[Any]:
        if not (self._decode or options.raw):
            return self._wait(self._locked(self._start, batch, options))
        return [
            result_of(outputs, self._spec, options, sample[0], self._decode)
            for outputs, sample in zip(self._locked(self._infer, batch), batch, strict=True)
        ]

    def submit(self, batch: Sequence[FrameSet], options: CallOptions) -> Waiter:
        if self._decode or options.raw:
            return self.run(batch, options).copy
        return functools.partial(self._wait, self._locked(self._start, batch, options))

    def run_regions(self, sample: FrameSet, regions: Sequence[Region], options: CallOptions) -> list[Any]:
        return self._uploading.call(self._run_regions, sample, regions, options)

    def stage_times(self, sample: FrameSet, options: CallOptions, runs: int) -> dict[str, list[float]]:
        return self._locked(self._time_stages, sample, options, runs)

    def input_buffer(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return self._locked(new_input_buffer, self._gpu, shape)

    def close(self) -> None:
        self._closed = True
        self._unload_unless_in_use(CLOSE_SECONDS)

    def _unload_unless_in_use(self, seconds: float) -> None:
        """If this thread was interrupted in a call, or another stays in one, that call unloads when it ends."""
        if self._program and not any(lock.held_by_this_thread() for lock in self._waiting):
            with suppress(InferenceError):
                self._lock.call_if_free(seconds, self._in_context, self._unload, ())

    def _locked(self, work: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._lock.call(self._in_context, work, arguments)
        finally:
            if self._closed:
                self._unload_unless_in_use(0)

    def _in_context(self, work: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        if self.failure:
            raise self.failure.with_traceback(None)
        callers_context = self._gpu.enter()
        try:
            return work(*arguments)
        except RuntimeError as error:
            raise self._explained(error) from error
        except BaseException:
            with suppress(RuntimeError):  # the next call meets it again
                self._gpu.synchronize()  # whatever was enqueued must be over before its memory is used again
            raise
        finally:
            self._gpu.leave(callers_context)

    def _explained(self, error: RuntimeError) -> EdgekitError:
        """An error is fatal if the stream goes on reporting it."""
        try:
            self._gpu.synchronize()
        except RuntimeError:
            self.failure = DeviceLostError(f"CUDA failed and cannot recover: {error}. Restart the process.")
        return self.failure or InferenceError(f"CUDA failed: {error}. If memory is short, close other programs.")

    def _load(self, load_executor: Callable[[], Executor], options: CallOptions, mapped: bool) -> None:
        executor = load_executor()
        check_fits(self._spec, executor)
        on_gpu = bool(self._spec.head) and not self._decode
        self._program = Program(self._gpu, executor, self._spec, options, mapped, decode=on_gpu)
        self._done = [self._gpu.event() for _ in range(SLOTS)]

    def _unload(self) -> None:
        self._land_all()
        self._gpu.synchronize()  # a tiled call's upload belongs to no batch
        self._uploads, self._program = [Upload(self._gpu) for _ in self._uploads], None

    def _open_program(self) -> Program:
        if self._closed or self._program is None:
            raise closed(self._spec.task)
        return self._program

    def _run_regions(self, sample: FrameSet, regions: Sequence[Region], options: CallOptions) -> list[Any]:
        frames = self._locked(self._upload, sample)
        crops = [[one._replace(left=x, top=y, width=w, height=h) for one in frames] for x, y, w, h in regions]
        waiters = [self.submit(batch, options) for batch in batches(crops, self._spec.batch)]
        return [found for waiter in waiters for found in waiter()]

    def _upload(self, sample: FrameSet) -> FrameSet:
        self._open_program()
        uploads = zip(sample, self._uploads, strict=True)
        return [frame._replace(pixels=upload.put(frame.pixels)) for frame, upload in uploads]

    def _start(self, batch: Sequence[FrameSet], options: CallOptions) -> PendingBatch:
        program = self._open_program()
        graph, slot = program.graph(len(batch)), program.next_slot
        self._land(self._flights[slot])
        program.stage(batch, options)
        program.launch(graph)
        self._gpu.record(self._done[slot])
        flight = self._flights[slot] = PendingBatch(slot, batch)
        return flight

    def _wait(self, flight: PendingBatch) -> list[Any]:
        if flight.outcome is None:
            try:
                # Outside the main lock, so that other threads can stage frames.
                self._waiting[flight.slot].call(self._done[flight.slot].synchronize)
                self._lock.call(self._read, flight)
            except RuntimeError as error:
                raise self._locked(self._explained, error) from error
            finally:
                if self._closed:
                    self._unload_unless_in_use(0)
        if isinstance(flight.outcome, list):
            return flight.outcome
        raise flight.outcome or closed(self._spec.task)

    def _land(self, flight: PendingBatch | None) -> None:
        """Free a slot whose caller has not come for its result yet."""
        if flight:
            self._done[flight.slot].synchronize()
            self._read(flight)

    def _land_all(self) -> None:
        for flight in self._flights:
            self._land(flight)

    def _read(self, flight: PendingBatch) -> None:
        if flight.outcome is None and self._program:
            results = zip(self._program.results[flight.slot], flight.batch, strict=False)
            try:
                flight.outcome = [result.read(self._spec.names, sample[0]) for result, sample in results]
            except EdgekitError as error:
                flight.outcome = error
        if self._flights[flight.slot] is flight:
            self._flights[flight.slot] = None

    def _infer(self, batch: Sequence[FrameSet]) -> list[Tensors]:
        program = self._open_program()
        self._land_all()
        program.stage(batch, CallOptions(raw=True))
        program.launch(program.graph(len(batch)))
        return program.read_outputs(len(batch), bool(self._spec.tensors) and on_a_gpu(batch[0][0].pixels))

    def _time_stages(self, sample: FrameSet, options: CallOptions, runs: int) -> dict[str, list[float]]:
        """Uploading is timed on the host, to its end; each other stage is a graph of its own between two events."""
        program, gpu = self._open_program(), self._gpu
        self._land_all()
        graphs = {name: program.captured(step) for name, step in program.steps(1).items()}
        events = [gpu.event(timed=True) for _ in range(len(graphs) + 1)]

        def run_in_stages() -> None:
            gpu.record(events[0])
            for graph, event in zip(graphs.values(), events[1:], strict=True):
                graph()
                gpu.record(event)

        times: dict[str, list[float]] = {name: [] for name in ("upload", *graphs)}
        for _ in range(runs):
            self._open_program()
            start = time.perf_counter()
            program.stage([sample], options)
            gpu.synchronize()
            times["upload"].append(time.perf_counter() - start)
            program.launch(run_in_stages)
            gpu.synchronize()
            for index, name in enumerate(graphs):
                times[name].append(gpu.seconds_between(events[index], events[index + 1]))
        return times
