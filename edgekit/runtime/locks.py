"""A lock for code that Ctrl-C or a signal handler can interrupt at any point."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from edgekit.errors import EdgekitError

Result = TypeVar("Result")


class Lock:
    """It is held only while a function runs. No exception leaves it held, and a thread never waits for itself."""

    def __init__(self) -> None:
        # An RLock notes its owner in the same step as it is taken, so no signal handler can come between the two.
        self._lock = threading.RLock()
        self.held_by_this_thread: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def call(self, work: Callable[..., Result], *arguments: Any) -> Result:
        if self.held_by_this_thread():
            raise reentered()
        return self._holding(-1, work, arguments)

    def call_if_free(self, seconds: float, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if this thread holds the lock, or if another still does after so many seconds."""
        return None if self.held_by_this_thread() else self._holding(max(seconds, 0), work, arguments)

    def _holding(self, seconds: float, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            try:
                if not self._lock.acquire(True, seconds):
                    return None
                return work(*arguments)
            finally:
                if self.held_by_this_thread():
                    self._lock.release()
        except BaseException:
            if self.held_by_this_thread():  # the interrupt came inside the `finally`
                self._lock.release()
            raise


def reentered() -> EdgekitError:
    return EdgekitError(
        "A signal handler called a model while its thread was in another call to it."
        " Only `close` works there: set a flag in the handler, and make the call afterwards."
    )
