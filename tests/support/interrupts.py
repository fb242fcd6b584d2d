"""Doing what a signal handler would at a chosen point of a call, so that a test can visit every point."""

import dis
import gc
import sys
import traceback
from pathlib import Path

import edgekit
from edgekit.backends import onnx_runtime as cpu
from tests.support import emulated_gpu

_PACKAGE = str(Path(edgekit.__file__).parent)
# Here every bytecode instruction is a point; in the rest of the package, every line.
_BY_INSTRUCTION = ("concurrency.py", "inference.py", "pipeline.py")
# These keep Python's own record of the current exception, and it never looks for signals between them.
_UNINTERRUPTIBLE = {dis.opmap.get(name) for name in ("PUSH_EXC_INFO", "POP_EXCEPT", "COPY", "RERAISE")}


class Trace:
    """Numbers the points that this thread passes, and calls `handler` at the first visit to `target`."""

    def __init__(self, target=None, handler=None):
        self.points, self.reached = {}, False
        self._target, self._handler = target, handler

    def __enter__(self):
        self._earlier = sys.gettrace()
        gc.disable()  # a finalizer would swallow the handler's exception
        sys.settrace(self._enter_function)
        return self

    def __exit__(self, *_):
        sys.settrace(self._earlier)
        gc.enable()

    def _enter_function(self, frame, event, _):
        file = frame.f_code.co_filename
        if self.reached or not file.startswith(_PACKAGE):
            return None
        if file == cpu.__file__ and _called_by(frame, emulated_gpu):  # no signal handler runs on a GPU
            return None
        frame.f_trace_opcodes = file.endswith(_BY_INSTRUCTION)
        frame.f_trace_lines = not frame.f_trace_opcodes
        return self._step

    def _step(self, frame, event, _):
        if event in ("line", "opcode") and not self.reached:
            if frame.f_code.co_code[frame.f_lasti] in _UNINTERRUPTIBLE:
                return self._step
            # A helper's instruction is another point for each place that leads to it.
            callers = (frame.f_back, frame.f_back.f_back) if frame.f_code.co_filename.endswith("concurrency.py") else ()
            point = tuple((one.f_code.co_filename, one.f_lineno, one.f_lasti) for one in (frame, *callers))
            self.points[point] = None
            if point == self._target:
                self.reached = True
                self._handler()
        return self._step


def _called_by(frame, module):
    return any(caller.f_code.co_filename == module.__file__ for caller, _ in traceback.walk_stack(frame))


def points_of(call):
    with Trace() as trace:
        call()
    return list(trace.points)
