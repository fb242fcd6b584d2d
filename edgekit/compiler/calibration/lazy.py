"""Samples that are in memory only while they are in use. One 8K frame takes 100 MB."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from edgekit.backends.executor import Sample


class LazySamples(Sequence[Sample]):
    """Each sample is read when it is asked for. A slice is as lazy."""

    def __init__(self, readers: Iterable[Callable[[], Sample]]) -> None:
        self._readers = list(readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __getitem__(self, index: Any) -> Any:
        return LazySamples(self._readers[index]) if isinstance(index, slice) else self._readers[index]()

    def __iter__(self) -> Iterator[Sample]:
        return (read() for read in self._readers)


def joined(*parts: Sequence[Sample]) -> LazySamples:
    """The samples of all parts in turn, without reading any."""
    return LazySamples(partial(part.__getitem__, index) for part in parts for index in range(len(part)))


def mapped(change: Callable[[Sample], Sample], samples: Sequence[Sample]) -> LazySamples:
    """Each sample as `change` leaves it, without reading any."""
    return LazySamples(partial(lambda index: change(samples[index]), index) for index in range(len(samples)))
