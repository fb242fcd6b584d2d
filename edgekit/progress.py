"""The callback through which long jobs report their progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[str, int, int], None]
"""Called with the stage's name, the steps done and the steps in all."""


def silent(stage: str, done: int, total: int) -> None:
    """Ignore a report of progress."""


def tracked(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    """Yield the items, reporting each one that the caller has finished with."""
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    progress(stage, len(items), len(items))
