"""Frames from many feeds, in batches through one Detector, as one run of events."""

import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from edgekit.errors import InputError
from edgekit.runtime.detector import Detector
from edgekit.runtime.streaming import detect_batches
from edgekit.video.events import Event, Health
from edgekit.video.feed import Feed, Shot, Wakeup
from edgekit.video.readers import choose_library, reader_for
from edgekit.video.sources import Sources, name_sources

SLOW_CALLER_SECONDS = 0.05  # for an event. Frames taken ahead for such a caller would only grow old
_LONGEST_TIMEOUT = 3600
_JOIN_SECONDS = 10


class Watch:
    """An iterator of events. It stops its sources when it is closed or dropped, from any thread or a signal handler."""

    def __init__(self, feeds: "Feeds", events: Iterator[Event]) -> None:
        self._feeds, self._events = feeds, events
        weakref.finalize(self, feeds.stop)

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Event:
        return next(self._events)

    def close(self) -> None:
        self._feeds.stop()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Feeds:
    """The sources of one watch. A batch is what is ready, so none of them ever waits for another."""

    def __init__(self, detector: Detector, sources: Sources, decoder: str, timeout: float) -> None:
        spec = detector.bundle.manifest.spec
        if len(spec.recipes) > 1:
            raise InputError("The model takes several frames at once, and watch() gives it one. Call it with a dict.")
        if not isinstance(timeout, int | float) or not 0 < timeout <= _LONGEST_TIMEOUT:
            raise InputError(f"timeout is {timeout!r}. Pass the seconds of silence that make an outage, up to 3600.")
        self._changed, self._process = Wakeup(), os.getpid()
        named, library = name_sources(sources), choose_library(decoder)
        self.members = [
            Feed(name, reader_for(source, library, timeout, spec.scaling), self._changed, spec.batch + 1)
            for name, source in named.items()
        ]
        self.stopped = False
        self._stopping: set[int] = set()  # the threads that are inside `stop`
        self._turns = list(self.members)  # the one served longest ago is first
        self._live, self._slow_caller = any(feed.live for feed in self.members), False

    def start(self, detector: Detector, others: Sequence["Feeds"], **options: Any) -> Watch:
        taken = {feed.name for feeds in others for feed in feeds.members}
        if name := next((feed.name for feed in self.members if feed.name in taken), None):
            raise InputError(f"{name} is being watched already. Close that watch, or give this source another name.")
        detector([], **options)  # refuses bad options now, and not at the first frame
        watch = Watch(self, self._events(detector, options))  # first, so that it stops the threads after Ctrl-C
        for feed in self.members:
            feed.thread.start()
        return watch

    def stop(self, error: str | None = None) -> None:
        if os.getpid() != self._process:  # after a fork, the decoders are still the parent's
            return
        self.stopped, caller = True, threading.get_ident()
        # A signal handler or the garbage collector may call this on a thread that the feeds' threads are waiting for.
        may_wait = caller not in self._stopping and all(feed.thread.ident != caller for feed in self.members)
        try:
            self._stopping.add(caller)
            for feed in self.members:
                feed.stop(error)
            deadline = time.monotonic() + _JOIN_SECONDS
            for feed in self.members:
                if may_wait and feed.thread.is_alive():
                    feed.thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._stopping.discard(caller)

    def _events(self, detector: Detector, options: dict[str, Any]) -> Generator[Event, None, None]:
        try:
            while (outages := self._wait()) is not None:
                yield from outages
                results = detect_batches(detector, self._batches(detector), _pixels, _color, **options)
                for shot, found in results:
                    if self.stopped:
                        return
                    now = time.monotonic()
                    if len(found):
                        shot.feed.last_detection = now
                    yield Event(shot.feed.name, found, now - shot.arrival, shot.number, picture=shot.picture)
                    self._slow_caller = self._live and time.monotonic() - now > SLOW_CALLER_SECONDS
        except Exception as error:
            if not self.stopped:  # otherwise the Detector was closed under this thread
                self.stop(str(error))
                raise
        finally:
            self.stop()

    def _wait(self) -> list[Event] | None:
        """Until there is something to hand out. Returns the outages that are due, or None at the end."""
        while not self.stopped:
            finished = all(feed.finished for feed in self.members)  # read first: a feed's last news comes before it
            outages = []
            for feed in filter(_has_outage_due, self.members):
                with suppress(IndexError):  # it was stopped meanwhile
                    outages.append(Event(feed.name, outage=feed.outages.popleft()))
            for feed in self.members:
                if feed.crash:
                    raise feed.crash
            if outages or any(feed.waiting for feed in self.members):
                return outages
            if finished:
                break
            self._changed.wait()
        return None

    def _batches(self, detector: Detector) -> Iterator[list[Shot]]:
        """For as long as frames are ready. Then the results under way are handed out, and nothing is held back."""
        if self._slow_caller:
            yield self._take(1)
            return
        while not self._slow_caller and (batch := self._take(detector.bundle.manifest.spec.batch)):
            yield sorted(batch, key=_color)

    def _take(self, count: int) -> list[Shot]:
        batch: list[Shot] = []
        if any(feed.crash or _has_outage_due(feed) for feed in self.members):
            return batch
        while len(batch) < count and (shot := next(filter(None, map(Feed.take, self._turns)), None)):
            batch.append(shot)
            self._turns.remove(shot.feed)
            self._turns.append(shot.feed)
        return batch


def health(detector: Detector, watched: Sequence[Feeds]) -> Health:
    """Of the watches that run or, when none does, of the last."""
    shown = [feeds for feeds in watched if not feeds.stopped] or watched[-1:]
    cameras = {feed.name: feed.health() for feeds in shown for feed in feeds.members}
    error = str(detector.failure) if detector.failure else None
    return Health(not error and all(one.state in ("live", "ended") for one in cameras.values()), error, cameras)


def _has_outage_due(feed: Feed) -> bool:
    """A camera's waiting frame is newer than its outage. A file's frames are older."""
    return bool(feed.outages) and (feed.live or not feed.waiting)


def _pixels(shot: Shot) -> Any:
    return shot.picture.pixels


def _color(shot: Shot) -> str:
    return shot.picture.color
