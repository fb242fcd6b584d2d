"""One source's thread, and the slot in which its frames wait for the Detector."""

import threading
import time
from collections import deque
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from edgekit.video.decoders.process import SourceError
from edgekit.video.events import CameraHealth, State
from edgekit.video.pictures import Picture
from edgekit.video.readers import CameraReader, FileReader

FIRST_DELAY, LONGEST_DELAY = 0.25, 8.0  # seconds between attempts, doubling from one to the other
_RATE_FRAMES = 30

_Status = tuple[State, str | None]  # and its reason


class Shot(NamedTuple):
    feed: "Feed"
    number: int
    picture: Picture
    arrival: float


class Wakeup:
    """Wakes one waiting thread, which then looks for what has changed. A signal handler may `set` it."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[None] = SimpleQueue()  # unlike an Event or a Condition, it is reentrant

    def set(self) -> None:
        if self._queue.empty():
            self._queue.put(None)

    def wait(self, seconds: float | None = None) -> None:
        with suppress(Empty):
            self._queue.get(timeout=seconds)


class Feed:
    """A camera keeps only its newest frame. A file keeps `depth`, and waits.

    It has no lock, which a signal handler could find held or Ctrl-C could leave held. Frames and outages pass through
    deques, whose single steps are atomic, and only the feed's own thread changes the figures.
    """

    def __init__(self, name: str, reader: CameraReader | FileReader, changed: Wakeup, depth: int) -> None:
        self.name, self.live = name, reader.live
        self.waiting: deque[Shot] = deque()
        self.outages: deque[str] = deque(maxlen=1)  # not yet reported
        self.crash: Exception | None = None
        self.last_detection: float | None = None
        self.thread = threading.Thread(target=self._run, name=f"edgekit {name}", daemon=True)
        self._reader, self._changed, self._depth, self._resume = reader, changed, depth, Wakeup()
        self._status: _Status = ("connecting", None)
        self._stopped: _Status | None = None  # the last status, whatever the thread does after `stop`
        self._size: tuple[int, int] | None = None
        self._arrivals: deque[float] = deque(maxlen=_RATE_FRAMES)
        self._frames = self._dropped = self._outages = self._failures = 0

    @property
    def finished(self) -> bool:
        return (self._stopped or self._status)[0] in ("ended", "failed", "stopped")

    def take(self) -> Shot | None:
        """The oldest frame that waits."""
        try:
            shot = self.waiting.popleft()
        except IndexError:
            return None
        if not self.live:
            self._resume.set()
        return shot

    def stop(self, error: str | None = None) -> None:
        """Returns at once. The thread ends soon after."""
        if not self._stopped:
            done = self.finished and not self.waiting
            self._stopped = self._status if done else ("failed" if error else "stopped", error)
        self.waiting.clear()
        self.outages.clear()
        self._resume.set()
        self._changed.set()
        self._reader.interrupt()

    def health(self) -> CameraHealth:
        (state, reason), arrivals, now = self._stopped or self._status, self._arrivals.copy(), time.monotonic()
        flowing = state == "live" and len(arrivals) > 1 and now > arrivals[0]
        return CameraHealth(
            state=state,
            reason=reason,
            size=self._size,
            fps=(len(arrivals) - 1) / (now - arrivals[0]) if flowing else 0.0,
            frames=self._frames,
            dropped=self._dropped,
            total=self._reader.total,
            outages=self._outages,
            failures=self._failures,
            seconds_since_frame=now - arrivals[-1] if arrivals else None,
            seconds_since_detection=None if self.last_detection is None else time.monotonic() - self.last_detection,
        )

    def _run(self) -> None:
        try:
            delay = FIRST_DELAY
            while not self._stopped:
                lasted = self._read_once()
                if lasted > LONGEST_DELAY:  # a camera that fails as soon as it is back is given longer and longer
                    delay = FIRST_DELAY
                if not self.live:
                    return
                self._resume.wait(delay)
                delay = min(2 * delay, LONGEST_DELAY)
        except Exception as error:  # for the application's thread to raise
            self.crash = error
            self.stop(str(error))
        finally:
            if self._reader.process:
                self._reader.process.close()

    def _read_once(self) -> float:
        """Returns the seconds for which frames came."""
        first, reason = None, None
        try:
            with closing(self._reader.pictures()) as pictures:
                for picture in pictures:
                    first = first or time.monotonic()
                    if not self._put(picture):
                        break
        except SourceError as error:
            reason = str(error)
        self._end(reason)
        return time.monotonic() - first if first else 0

    def _put(self, picture: Picture) -> bool:
        if self.live:
            self._drop()
        while len(self.waiting) >= self._depth and not self._stopped:
            self._resume.wait()
        if self._stopped:
            return False
        if self._status[0] != "live":
            self._arrivals.clear()
        now = time.monotonic()
        self._arrivals.append(now)
        self._status, self._size = ("live", None), picture.size
        self._frames += 1
        self.waiting.append(Shot(self, self._frames - 1, picture, picture.time if self.live else now))
        self._changed.set()
        return True

    def _end(self, reason: str | None) -> None:
        if self._stopped:
            return
        if self.live:
            self._drop()
        (state, earlier), failed = self._status, bool(reason)
        self._failures += failed
        self._outages += failed and state != "down"
        # Health shows a camera's outage by the time that it is reported. A file is finished only after its outage.
        if self.live:
            self._status = ("down", reason)
        if reason and reason != earlier:
            self.outages.append(reason)
        if not self.live:
            self._status = ("failed" if reason else "ended", reason)
        self._changed.set()

    def _drop(self) -> None:
        self._dropped += self.take() is not None
