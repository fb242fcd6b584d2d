"""Generated scenes: a patch of runway seen from above, with debris on it."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.errors import InputError

Image = NDArray[np.uint8]
Points = NDArray[np.float64]

_SUBPIXEL_BITS = 4
_GRAIN_TILE = 192
_PLACES_TRIED = 20


class Scene(NamedTuple):
    """A generated frame and the labels of its debris."""

    image: Image  # BGR
    xyxy: NDArray[np.float32]
    class_id: NDArray[np.int64]


def scene(seed: int, width: int = 640, height: int = 360, *, zoom: float = 1.0) -> Scene:
    """Draw a runway with debris that never overlaps. The same arguments give the same scene.

    Debris is sized by the longer side, times `zoom`. Raises InputError unless the width and height are positive.
    """
    if width < 1 or height < 1:
        raise InputError(f"A scene cannot be {width}x{height}. Give a positive width and height.")
    rng = np.random.default_rng(seed)
    size, unit = np.array((width, height)), max(width, height) * zoom
    image = _pavement(rng, width, height, unit)
    shadow = rng.uniform(-0.004, 0.004, 2) * unit
    boxes, class_ids = np.empty((0, 4)), []
    for class_id in rng.integers(len(NAMES), size=rng.integers(4, 10)):
        make_parts, lengths = _DEBRIS[NAMES[class_id]]
        pose = _rotation(rng.uniform(0, 2 * np.pi)) * rng.uniform(*lengths) * unit
        parts = [_Polygon(outline @ pose, color) for outline, color in make_parts(rng)]
        corners = np.concatenate([part.outline for part in parts])
        extent = np.concatenate([corners.min(axis=0), corners.max(axis=0)])
        place = _free_place(rng, extent, boxes, size, margin=0.01 * unit)
        if place is not None:
            for outline, _ in parts:
                _fill(image, outline + place + shadow, (52, 50, 48))
            for outline, color in parts:
                _fill(image, outline + place, color)
            boxes = np.vstack([boxes, extent + np.tile(place, 2)])
            class_ids.append(class_id)
    _add_grain(rng, image)
    return Scene(image, boxes.astype(np.float32), np.array(class_ids, np.int64))


def _pavement(rng: np.random.Generator, width: int, height: int, unit: float) -> Image:
    """Draw mottled asphalt with joints, painted lines and cracks."""
    asphalt = rng.uniform(82, 128) + rng.uniform(-4, 4, 3)
    mottle = cv2.resize(rng.normal(0, 5, (5, 7)), (56, 40), interpolation=cv2.INTER_CUBIC) + rng.normal(0, 2, (40, 56))
    image = np.asarray(cv2.resize((mottle[..., None] + asphalt).astype(np.uint8), (width, height)), np.uint8)
    heading, size = rng.uniform(0, np.pi), np.array((width, height))
    bands: list[tuple[float, float, ArrayLike]] = [(heading + turn, 0.003, asphalt * 0.65) for turn in (0, np.pi / 2)]
    bands += [(heading, rng.uniform(0.03, 0.08), (212, 216, 218)), (heading, 0.016, (60, 185, 220))]
    for angle, thickness, color in bands:
        if rng.random() < 0.7:
            band = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (size.sum(), thickness * unit / 2)
            _fill(image, band @ _rotation(angle) + rng.random(2) * size, color)
    for _ in range(rng.integers(3)):
        crack = rng.random(2) * size + np.cumsum(rng.normal(rng.normal(0, 0.01, 2), 0.007, (16, 2)), axis=0) * unit
        _fill(image, np.concatenate([crack, crack[::-1] + 0.001 * unit]), asphalt * 0.7)
    return image


def _free_place(rng: np.random.Generator, extent: Points, taken: Points, size: Points, margin: float) -> Points | None:
    """Return an offset that puts a box inside the frame and clear of the others."""
    low, high = extent[:2] - margin, extent[2:] + margin
    places = rng.random((_PLACES_TRIED, 1, 2)) * (size - high + low) - low
    meets = (places + low < taken[:, 2:]) & (places + high > taken[:, :2])
    overlaps = np.any(meets[..., 0] & meets[..., 1], axis=1)
    return None if overlaps.all() or (high - low > size).any() else places[overlaps.argmin(), 0]


def _add_grain(rng: np.random.Generator, image: Image) -> None:
    tile = rng.standard_normal((_GRAIN_TILE, _GRAIN_TILE), np.float32) * rng.uniform(2, 6)
    grain = cv2.merge([(tile + 128).astype(np.uint8)] * 3)
    height, width = image.shape[:2]
    tiled = np.tile(grain, (height // _GRAIN_TILE + 1, width // _GRAIN_TILE + 1, 1))[:height, :width]
    cv2.addWeighted(image, 1, tiled, 1, -128, dst=image)


def _rotation(angle: float) -> Points:
    return np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])


def _fill(image: Image, outline: Points, color: ArrayLike) -> None:
    # OpenCV puts whole coordinates at pixel centres; boxes put them at pixel corners.
    corners = np.round((outline - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.fillPoly(image, [corners], np.asarray(color, float).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)


def save_scenes(folder: Path, width: int = 640, height: int = 360, count: int = 48) -> Path:
    """Write enough frames to calibrate INT8 on, and return the folder. Scene 0 is held out for demonstrations."""
    folder.mkdir(exist_ok=True)
    for seed in range(1, count + 1):
        cv2.imencode(".jpg", scene(seed, width, height).image)[1].tofile(folder / f"{seed}.jpg")
    return folder


class _Polygon(NamedTuple):
    outline: Points
    color: ArrayLike  # BGR


def _bar(left: float, right: float, top: float, bottom: float) -> Points:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def _arc(centre: float, radius: float, corners: int = 20, gap: float = 0.0) -> Points:
    """Return a regular polygon on the x axis, without the corners that lie within `gap` radians of that axis."""
    angles = np.linspace(gap, 2 * np.pi - gap, corners + 1)
    return np.stack([centre + radius * np.cos(angles), radius * np.sin(angles)], axis=1)


def _metal(rng: np.random.Generator) -> Points:
    steel, brass = (205, 198, 190), (105, 180, 210)
    return np.array(steel if rng.random() < 0.7 else brass) * rng.uniform(0.9, 1.1)


def _bolt(rng: np.random.Generator) -> list[_Polygon]:
    metal = _metal(rng)
    threads = [_Polygon(_bar(x, x + 0.025, -0.11, 0.11), metal * 0.55) for x in np.arange(-0.02, 0.47, 0.07)]
    return [
        _Polygon(_bar(-0.3, 0.5, -0.11, 0.11), metal * 0.9),
        _Polygon(_bar(-0.3, 0.5, -0.06, -0.01), metal * 1.15),
        *threads,
        _Polygon(_bar(-0.5, -0.27, -0.25, 0.25), metal * 0.8),
        _Polygon(_bar(-0.5, -0.27, -0.12, 0.12), metal * 1.05),
    ]


def _nut(rng: np.random.Generator) -> list[_Polygon]:
    metal = _metal(rng)
    return [
        _Polygon(_arc(0, 0.5, corners=6), metal * 0.85),
        _Polygon(_arc(0, 0.41), metal),
        _Polygon(_arc(0, 0.26), metal * 0.55),
        _Polygon(_arc(0, 0.2), (48, 46, 45)),
    ]


def _wrench(rng: np.random.Generator) -> list[_Polygon]:
    metal = _metal(rng)
    jaw = np.concatenate([_arc(0.37, 0.15, gap=0.45), [(0.37, -0.06), (0.34, 0), (0.37, 0.06)]])
    return [
        _Polygon(_bar(-0.3, 0.3, -0.055, 0.055), metal),
        _Polygon(_bar(-0.2, 0.2, -0.018, 0.018), metal * 0.75),
        _Polygon(jaw, metal),
        _Polygon(jaw * (-0.92, 0.92), metal),
    ]


def _rubber(rng: np.random.Generator) -> list[_Polygon]:
    """Return a torn strip of tyre tread."""
    x = np.linspace(-0.5, 0.5, 11)
    spine, half = rng.uniform(-0.5, 0.5) * (x**2 - 0.1), rng.uniform(0.15, 0.25) * (1 - 2.4 * x**2)
    edges = [np.stack([x, spine + side * half * rng.uniform(0.7, 1.2, len(x))], axis=1) for side in (-1, 1)]
    grooves = [_bar(x[i], x[i] + 0.03, spine[i] - 0.6 * half[i], spine[i] + 0.6 * half[i]) for i in (2, 4, 6, 8)]
    black = np.full(3, rng.uniform(16, 30))
    return [
        _Polygon(np.concatenate([edges[0], edges[1][::-1]]), black),
        *(_Polygon(groove, black + 34) for groove in grooves),
    ]


def _tag(rng: np.random.Generator) -> list[_Polygon]:
    """Return a luggage tag."""
    color = rng.choice([(45, 55, 215), (35, 125, 240), (200, 115, 40), (85, 170, 60)])
    body = np.array([(-0.5, -0.12), (-0.33, -0.27), (0.5, -0.27), (0.5, 0.27), (-0.33, 0.27), (-0.5, 0.12)])
    lines = [_Polygon(_bar(-0.1, rng.uniform(0.1, 0.34), y, y + 0.035), (90, 90, 90)) for y in (-0.09, 0.04)]
    label = _Polygon(_bar(-0.17, 0.41, -0.17, 0.17), (235, 238, 240))
    return [_Polygon(body, color), label, *lines, _Polygon(_arc(-0.35, 0.055), (50, 50, 50))]


# Each class's polygons, bottom first and about one unit long, and its range of lengths as shares of the longer side.
_DEBRIS = {
    "bolt": (_bolt, (0.065, 0.11)),
    "nut": (_nut, (0.045, 0.075)),
    "wrench": (_wrench, (0.11, 0.18)),
    "rubber": (_rubber, (0.08, 0.16)),
    "tag": (_tag, (0.07, 0.12)),
}
NAMES = tuple(_DEBRIS)
