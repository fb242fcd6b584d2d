"""Heads read from tables of decoded boxes and their scores: queries, SSD-style priors, and any other decoding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from edgekit.bundle import Head, Level, Span
from edgekit.bundle.head import Activation, BoxCoding
from edgekit.compiler.heads.reading import HeadCandidate
from edgekit.compiler.heads.tail import Tail
from edgekit.tasks.detection.decode import Floats

End = Literal["before", "after"]

_MOST = 0.51
_MOST_QUERIES = 2000
_NEIGHBOURS = 12  # rows, a multiple of the usual counts of boxes a cell


class Table(NamedTuple):
    span: Span
    rows: Floats  # boxes by channels

    def from_channel(self, channel: int, stop: int | None = None) -> "Table":
        return Table(replace(self.span, channel=channel), self.rows[:, channel:stop])


def tables_in(tail: Tail, names: list[str]) -> list[Table]:
    """Each tensor that is one table an image, both ways round."""
    tables = []
    for name in names:
        value = tail.values.get(name)
        if value is None or value.dtype != np.float32 or name not in tail.varying or value.ndim < 2:
            continue
        if value.ndim > 2 and len(value) == tail.batch and np.prod(value.shape[2:-1]) == 1:
            rows = value[0].reshape(value.shape[1], -1)
        elif value.ndim == 2 and tail.batch == 1:
            rows = value
        else:
            continue
        tables += [Table(Span(name, channels_last=True), rows), Table(Span(name), rows.T)]
    return [table for table in tables if len(table.rows) > 4]


def table_readings(
    tail: Tail, size: tuple[int, int], tables: list[Table], classes: int | None = None
) -> Iterator[HeadCandidate]:
    """Every pairing of boxes and scores whose values look the part. `classes` is their number, if it is known."""
    activations: dict[str, Activation] = {
        node.input[0]: "sigmoid" if node.op_type == "Sigmoid" else "softmax"
        for node in tail.nodes
        if node.op_type in ("Sigmoid", "Softmax")
    }
    for boxes in tables:
        if boxes.rows.shape[1] < 4 or not (reading := _read_boxes(tail, size, boxes.from_channel(0, 4))):
            continue
        if boxes.rows.shape[1] > 4:
            yield from _joined(tail, reading, boxes, classes)
            continue
        for scores in sorted(tables, key=lambda table: table.span.output not in activations):
            if scores.span.output == boxes.span.output or len(scores.rows) != len(boxes.rows):
                continue
            if activation := activations.get(scores.span.output) or _activation_of(scores.rows):
                yield from _with_scores(tail, reading, scores, activation)


def _read_boxes(tail: Tail, size: tuple[int, int], boxes: Table) -> HeadCandidate | None:
    """A reading whose scores are still to be filled in."""
    first, second = boxes.rows[:, :2], boxes.rows[:, 2:]
    ordered = (second >= first).all(axis=1).mean() > 0.95 and tail.made_by(boxes.span.output) != "Sigmoid"
    coding: BoxCoding = "xyxy" if ordered else "cxcywh"
    centres = (first + second) / 2 if ordered else first
    if not np.isfinite(boxes.rows).all() or (not ordered and (second < 0).mean() > 0.05):
        return None
    queries = _are_queries(tail, centres)
    y_first = not queries and _second_moves_more(centres) > 1.5
    unit = size if np.quantile(centres, 0.95) < 1.5 else (1, 1)
    low, high = np.quantile(centres[:, ::-1] if y_first else centres, (0.02, 0.98), axis=0) * unit / size
    # Priors cover the whole input; queries need only lie on it.
    if low.min() < -0.15 or high.max() > 1.15 or (not queries and (low.max() > 0.3 or high.min() < 0.7)):
        return None
    level = Level(len(boxes.rows), 1, (float(unit[0]), float(unit[1])), boxes.span, boxes.span)
    head = Head("DETR" if queries else "SSD", 1, (level,), coding, iou=None if queries else 0.5)
    return HeadCandidate(head, "read" if ordered and not queries else "assumed", y_first=y_first)


def _are_queries(tail: Tail, centres: Floats) -> bool:
    """Queries are few, come from layers that work on a list, and lie in no order. Priors come from feature maps."""
    shapes = [tail.values[name].shape for name in tail.roots]
    listed = any(shape[-2:-1] == (len(centres),) for shape in shapes)
    return listed and len(centres) <= _MOST_QUERIES and 1 / 3 < _second_moves_more(centres) < 3


def _second_moves_more(centres: Floats) -> float:
    """How many times further than the first coordinate, along the table. Priors come row by row, so x moves more."""
    if (blocks := len(centres) // _NEIGHBOURS) < _NEIGHBOURS:
        return 1
    path = centres[: blocks * _NEIGHBOURS].reshape(blocks, _NEIGHBOURS, 2).mean(axis=1)
    first, second = np.abs(np.diff(path / np.ptp(centres, axis=0).clip(1e-6), axis=0)).sum(axis=0) + 1e-6
    return float(second / first)


def _activation_of(rows: Floats) -> Activation | None:
    if rows.min() >= 0 and rows.max() <= 1:
        return "none"
    best = np.median(rows.max(axis=1))
    if best > 0 and _backgrounds(rows, _MOST):
        return "softmax"
    return "sigmoid" if best < 0 else None


def _backgrounds(rows: Floats, share: float) -> list[End]:
    """The ends of the classes that win in at least this share of the rows, the likelier first."""
    winners = rows.argmax(axis=1)
    wins: dict[End, float] = {"before": (winners == 0).mean(), "after": (winners == rows.shape[1] - 1).mean()}
    return [end for end in sorted(wins, key=lambda end: -wins[end]) if wins[end] >= share and rows.shape[1] > 1]


def _with_scores(tail: Tail, reading: HeadCandidate, scores: Table, activation: Activation) -> Iterator[HeadCandidate]:
    def with_classes(head: Head, first: int, classes: int) -> HeadCandidate:
        level = replace(head.levels[0], scores=replace(scores.span, channel=scores.span.channel + first))
        return replace(reading, head=replace(head, classes=classes, levels=(level,)))

    head, channels = replace(reading.head, activation=activation), scores.rows.shape[1]
    if activation != "softmax" and not (channels > 1 and np.allclose(scores.rows.sum(axis=1), 1, atol=1e-3)):
        yield with_classes(head, 0, channels)
        return
    if head.iou is None:  # a query stands for one object
        head = replace(head, multi_label=False)
    # A graph that selects shows which end it drops, so both can be tried.
    for end in _backgrounds(scores.rows, 0 if tail.selected else _MOST):
        background = end if activation == "softmax" else None
        yield with_classes(replace(head, background=background), int(end == "before"), channels - 1)


def _joined(tail: Tail, reading: HeadCandidate, table: Table, classes: int | None) -> Iterator[HeadCandidate]:
    """One table of a box, perhaps its objectness, and its class scores."""
    width = table.rows.shape[1]
    objectness = _has_objectness(tail, width, classes)
    if objectness is None or not _always_fractions(tail, table):
        return
    head, (level,) = reading.head, reading.head.levels
    if head.iou:
        head = replace(head, family="YOLO", iou=0.6 if objectness else 0.7)
    if objectness:
        level = replace(level, scores=table.from_channel(5).span, objectness=table.from_channel(4).span)
        yield replace(reading, head=replace(head, classes=width - 5, levels=(level,), activation="none"))
    else:
        yield from _with_scores(tail, replace(reading, head=head), table.from_channel(4), "none")


def _has_objectness(tail: Tail, width: int, classes: int | None) -> bool | None:
    """Told by the layers' widths: one for the whole row or one for a single channel, against one for the rest."""
    shapes = [tail.values[name].shape for name in tail.roots]
    channels = {shape[1] if len(shape) == 4 else shape[-1] for shape in shapes}
    if width == 5 or classes in (width - 4, width - 5):
        return width > 5 and classes == width - 5
    if width - 4 in channels:
        return False
    coupled = all(count % width == 0 and count > width for count in channels)
    return True if channels and (coupled or {1, width - 5} <= channels) else None


def _always_fractions(tail: Tail, table: Table) -> bool:
    """Whether all past the box stays from 0 to 1 whatever the layers give, as scores do and angles do not."""
    random, name = np.random.default_rng(0), table.span.output
    if name in tail.roots:
        return False
    noise = {root: random.normal(0, 4, tail.values[root].shape) for root in tail.behind([name])}
    value = tail.session((), [name]).run(tail.values | noise)[name].reshape(tail.values[name].shape)
    scores = value[..., 4:] if table.span.channels_last else value[..., 4:, :]
    return bool(scores.min() >= 0 and scores.max() <= 1)
