"""Running many frames through a runner, so that it never waits for its caller."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, TypeVar

from edgekit.runtime.runner import FrameRunner
from edgekit.tasks.task import Result

Item = TypeVar("Item")


def detect_each(
    runner: FrameRunner[Result], items: Iterable[Item], frame_of: Callable[[Item], Any], **options: Any
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with the result of its BGR frame, in order and in full batches."""
    remaining, size = iter(items), runner.bundle.manifest.spec.batch
    return detect_batches(runner, iter(lambda: list(islice(remaining, size)), []), frame_of, lambda _: "bgr", **options)


def detect_batches(
    runner: FrameRunner[Result],
    batches: Iterable[Sequence[Item]],
    frame_of: Callable[[Item], Any],
    color_of: Callable[[Item], str],
    tile: Any = None,
    **options: Any,
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with its result, in order. A batch is under way while the one before it is handed out."""
    under_way, tiled = [], options | {"tile": tile}
    for batch in batches:
        for color, group in groupby(batch, color_of):
            items = list(group)
            if tile is not None and tile is not False:  # one frame's tiles fill the batches by themselves
                yield from ((item, runner(frame_of(item), color, **tiled)) for item in items)
                continue
            under_way.append((items, runner.submit([frame_of(item) for item in items], color, **options)))
            if len(under_way) == 2:
                earlier, pending = under_way.pop(0)
                yield from zip(earlier, pending.result(), strict=True)
    for last, pending in under_way:
        yield from zip(last, pending.result(), strict=True)
