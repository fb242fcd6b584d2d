"""Running many frames through a Detector, so that it never waits for its caller."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, TypeVar

from edgekit.runtime.detector import Detector
from edgekit.tasks.detection.detections import Detections

Item = TypeVar("Item")


def detect_each(
    detector: Detector, items: Iterable[Item], frame_of: Callable[[Item], Any], color: str = "bgr", **options: Any
) -> Iterator[tuple[Item, Detections]]:
    """Each item with its detections, in order and in full batches."""
    remaining, size = iter(items), detector.bundle.manifest.spec.batch
    return detect_batches(
        detector, iter(lambda: list(islice(remaining, size)), []), frame_of, lambda _: color, **options
    )


def detect_batches(
    detector: Detector,
    batches: Iterable[Sequence[Item]],
    frame_of: Callable[[Item], Any],
    color_of: Callable[[Item], str],
    tile: Any = None,
    **options: Any,
) -> Iterator[tuple[Item, Detections]]:
    """Each item with its detections, in order. A batch is under way while the one before it is handed out."""
    under_way = []
    for batch in batches:
        for color, group in groupby(batch, color_of):
            items = list(group)
            if tile is not None and tile is not False:  # one frame's tiles fill the batches by themselves
                yield from ((item, detector(frame_of(item), color, tile=tile, **options)) for item in items)
                continue
            under_way.append((items, detector.submit([frame_of(item) for item in items], color, **options)))
            if len(under_way) == 2:
                earlier, pending = under_way.pop(0)
                yield from zip(earlier, pending.result(), strict=True)
    for last, pending in under_way:
        yield from zip(last, pending.result(), strict=True)
