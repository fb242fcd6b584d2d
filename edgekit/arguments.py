"""Checking the numbers, sizes and classes that callers pass."""

import difflib
import numbers
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from edgekit.errors import InputError
from edgekit.media.limits import MAX_SIDE

Classes = Iterable[int | str] | int | str | None


def fraction(name: str, value: Any) -> float:
    if not isinstance(value, float | numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is {value!r}. Pass a number from 0 to 1.")
    return float(value)


def positive_count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} is {value!r}. Pass a whole number of at least 1.")
    return int(value)


def reusable(classes: Classes) -> Classes:
    """An iterator would serve the first frame, and leave no class for the others."""
    return tuple(classes) if isinstance(classes, Iterator) else classes


def class_ids(classes: Classes, names: Sequence[str]) -> tuple[int, ...]:
    ids: list[int] = []
    for wanted in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
        if isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool) and 0 <= int(wanted) < len(names):
            ids.append(int(wanted))
        elif wanted in names:
            ids += [index for index, name in enumerate(names) if name == wanted]
        else:
            close = difflib.get_close_matches(str(wanted), names, 3) or names[:3]
            raise InputError(
                f"The model has no class {wanted!r}. Use a name such as {', '.join(map(repr, close))},"
                f" or an id from 0 to {len(names) - 1}."
            )
    return tuple(ids)


def parse_classes(text: str, names: Sequence[str]) -> list[int | str]:
    """From text such as person,2. A number that is also a class's name means that class."""
    entries = [text] if text in names else [entry.strip() for entry in text.split(",") if entry.strip()]
    if not entries:
        raise InputError("--classes names no class. Name at least one, or leave it out.")
    return [int(entry) if re.fullmatch(r"\d{1,9}", entry) and entry not in names else entry for entry in entries]


def parse_size(option: str, size: Sequence[int] | int | str | None, *, square: bool = False) -> tuple[int, int] | None:
    """A width and a height, from a pair or from text such as 1920x1080. With `square`, one side will do."""
    if size is None:
        return None
    sides: list[Any] = list(size) if isinstance(size, tuple | list) else [size]
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX\u00d7*,]\s*(\d{1,9})\s*)?", size)):
        sides = [int(side) for side in match.groups() if side]
    if square and len(sides) == 1:
        sides *= 2
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and 1 <= int(side) <= MAX_SIDE for side in sides):
        example = "640x384, or one side for a square" if square else "1920x1080"
        raise InputError(f"--{option} is {size!r}. Pass a width and a height from 1 to {MAX_SIDE}, such as {example}.")
    return int(sides[0]), int(sides[1])
