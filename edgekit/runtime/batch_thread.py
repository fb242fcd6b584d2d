"""The thread that runs submitted batches.

A ThreadPoolExecutor does not serve: Ctrl-C or a signal handler can arrive while its locks are held, which blocks it.
"""

import atexit
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.1


class Job:
    def __init__(self, work: Callable[[], list[Any]]) -> None:
        self._work = [work]
        self._outcome: list[Any] | BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            self._outcome = self._work.pop()()
        except BaseException as error:  # for whoever asks for the result
            self._outcome = error
        self._unfinished.release()

    def abandon(self) -> None:
        """Let go of what the work holds. Nobody may ask for the result."""
        self._work.clear()

    def wait(self) -> list[Any] | BaseException:
        while self._outcome is None:
            if self._unfinished.acquire(timeout=_POLL_SECONDS):  # an interrupted waiter may never pass it on
                self._unfinished.release()
        return self._outcome

    def result(self) -> list[Any]:
        if isinstance(outcome := self.wait(), BaseException):
            raise outcome
        return outcome


class Worker:
    """Runs jobs in order. Its thread needs no lock that a caller holds, and ends when this is stopped or dropped."""

    def __init__(self, depth: int) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._latest: deque[weakref.ref[Job]] = deque(maxlen=depth)  # the queue keeps unfinished jobs alive
        self._stopped, self._process = False, os.getpid()
        dropped = weakref.ref(self, self._queue.put)
        self._thread = threading.Thread(target=_serve, args=(self._queue, dropped), name="edgekit", daemon=True)
        self._thread.start()
        _workers.add(self)

    def wait_for_capacity(self) -> None:
        """Until fewer than `depth` jobs are unfinished."""
        if len(self._latest) == self._latest.maxlen and not self._on_own_thread() and (job := self._latest[0]()):
            job.wait()

    def submit(self, work: Callable[[], list[Any]]) -> Job | None:
        """None once it has been stopped."""
        job = Job(work)
        if self._on_own_thread():  # from a decode function, which cannot wait for a job behind its own
            job.run()
            return job
        self._queue.put(job)
        if self._stopped:  # asked only now, as the job may have been queued behind the stop
            job.abandon()
            return None
        self._latest.append(weakref.ref(job))
        return job

    def stop(self, seconds: float) -> None:
        """End the thread after the jobs that it has been given, and wait so long for that."""
        self._stopped = True
        self._queue.put(None)
        if not self._on_own_thread():
            self._thread.join(seconds)

    def wait_until_idle(self) -> None:
        if os.getpid() != self._process:
            return
        if last := self.submit(list):
            last.wait()
        else:
            self._thread.join()

    def _on_own_thread(self) -> bool:
        return threading.current_thread() is self._thread


def _serve(jobs: "queue.SimpleQueue[object]", dropped: object) -> None:
    """`dropped` is a weak reference, which queues itself only if something keeps it alive."""
    while isinstance(job := jobs.get(), Job):
        job.run()
        del job


_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


@atexit.register
def _finish_jobs() -> None:
    """ONNX Runtime aborts the process if Python ends while a thread is inside it."""
    for worker in list(_workers):
        worker.wait_until_idle()
