"""Selecting rows of a result."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError


def selected_rows(count: int, index: Any) -> NDArray[np.intp]:
    """The rows that a NumPy index selects. NumPy itself takes `False`, or an empty mask, to select none."""
    if isinstance(index, str):
        raise InputError(f"The index {index!r} is text. Select a class with found[found.labels == {index!r}].")
    rows = np.atleast_1d(np.arange(count)[index])
    empty_mask = isinstance(index, np.ndarray) and index.dtype == bool and count and not index.size
    if rows.ndim > 1 or empty_mask:
        raise InputError(
            f"The index {index!r} does not say which of the {count} rows to keep. Pass row numbers, or one truth"
            ' value a row, such as found.labels == "car" or np.isin(found.labels, ["car", "bus"]).'
        )
    return rows


class LabelList(list[str]):
    """A list of class names. Compared with one name it gives a truth value for each, as an array does."""

    __slots__ = ()
    __hash__ = None

    def __init__(self, labels: Iterable[str] = ()) -> None:
        super().__init__(labels)
        if representer := getattr(sys.modules.get("yaml"), "representer", None):
            _dump_as_list(representer)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain list, which a program without edgekit can load."""
        return list, (list(self),)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([label == other for label in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer) and not isinstance(index, bool):
            return super().__getitem__(index)
        labels = LabelList(map(super().__getitem__, selected_rows(len(self), index).tolist()))
        return labels[0] if getattr(index, "ndim", None) == 0 else labels


@cache
def _dump_as_list(representer: Any) -> None:
    """PyYAML goes by an object's exact type: `safe_dump` would refuse a LabelList, and `dump` would tag it."""
    for kind in (representer.SafeRepresenter, representer.Representer):
        kind.add_multi_representer(LabelList, kind.represent_list)
