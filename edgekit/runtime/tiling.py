"""Cutting a large frame into overlapping tiles."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from edgekit.arguments import parse_size
from edgekit.bundle import Recipe
from edgekit.errors import InputError
from edgekit.tasks.task import Region

MAX_TILES = 1024
MIN_SIDE = 16


@dataclass(frozen=True)
class Tiling:
    """How to tile a frame: what a call's `tile=` takes when a size alone is not enough.

    Args:
        size: A tile's side, or its width and height. None is the network's input size.
        overlap: The least share of a tile that its neighbour also covers, up to 0.75.
        match: The IoU above which boxes of two tiles are one object.

    Raises:
        InputError: A side is under 16 pixels, or a share is out of range.
    """

    size: int | tuple[int, int] | None = None
    overlap: float = 0.2
    match: float = 0.5

    def __post_init__(self) -> None:
        sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
        usable = len(sides) == 2 and all(isinstance(side, numbers.Integral) and int(side) >= MIN_SIDE for side in sides)
        if self.size is not None and not usable:
            raise InputError(
                f"The tile size is {self.size!r}. Pass a side, or a width and a height, in whole pixels"
                f" and at least {MIN_SIDE}."
            )
        for name, value, most in (("overlap", self.overlap, 0.75), ("match", self.match, 1)):
            if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most:
                raise InputError(f"The tiles' {name} is {value!r}. Pass a number from 0 to {most}.")

    @classmethod
    def parse(cls, text: str) -> "Tiling":
        """Read the text of `--tile`: "auto", a side, or a size such as 640x384."""
        return cls(None if text.strip().lower() == "auto" else parse_size("tile", text, square=True))


Tile = bool | int | tuple[int, int] | Tiling


def regions(width: int, height: int, tile: Tile, recipe: Recipe) -> list[Region]:
    """Return the whole frame, then its tiles row by row. If its sides are even, so are all edges, as NV12 needs."""
    tiling = as_tiling(tile)
    size = tiling.size or (recipe.width, recipe.height)
    tile_width, tile_height = size if isinstance(size, tuple | list) else (size, size)
    columns, rows = _spans(width, int(tile_width), tiling.overlap), _spans(height, int(tile_height), tiling.overlap)
    count = len(columns) * len(rows)
    if count > MAX_TILES:
        raise InputError(
            f"A {width}x{height} frame needs {count} tiles of {tile_width}x{tile_height}, and the limit is"
            f" {MAX_TILES}. Use larger tiles or less overlap."
        )
    tiles = [(left, top, across, down) for top, down in rows for left, across in columns]
    return [(0, 0, width, height), *tiles] if count > 1 else tiles


def as_tiling(tile: Any) -> Tiling:
    """Return the `Tiling` that a call's `tile` argument stands for."""
    return tile if isinstance(tile, Tiling) else Tiling(None if tile is True else tile)


def _spans(length: int, side: int, overlap: float) -> list[tuple[int, int]]:
    """Return the start and length of the fewest tiles that cover a side, evenly spread."""
    side += side % 2
    if side >= length:
        return [(0, length)]
    spare, stride = length - side, (side - math.ceil(side * overlap)) // 2 * 2
    steps = math.ceil(spare / stride)
    return [*((math.ceil(step * spare / steps / 2) * 2, side) for step in range(steps)), (spare, side)]
