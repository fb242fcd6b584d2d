"""Heads whose boxes the graph decodes itself: a DETR's queries, an SSD's priors, or a YOLO's one output table."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from edgekit.bundle import Head, Level
from edgekit.bundle.head import Activation, BoxCoding
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.family import HeadCandidate, HeadFamily, Table
from edgekit.compiler.preprocessing.recipe_settings import Size
from edgekit.tasks.detection.decode import Floats

_End = Literal["before", "after"]  # where a background channel lies, next to the classes

_MAJORITY = 0.51
_MOST_QUERIES = 2000
_NEIGHBOURS = 12  # rows that are averaged; a multiple of the usual numbers of priors a cell


class DecodedBoxesFamily(HeadFamily):
    """The boxes are a table of corners, or of centres and sizes. The scores are in that table or in another."""

    def from_tables(
        self, trace: DecodeTrace, size: Size, tables: list[Table], classes: int | None
    ) -> Iterator[HeadCandidate]:
        """Yield every pairing of a table that looks like boxes with one that looks like their scores."""
        activations: dict[str | None, Activation] = {
            value.name: "sigmoid" if node.op_type == "Sigmoid" else "softmax"
            for node in trace.nodes
            if node.op_type in ("Sigmoid", "Softmax") and (value := node.inputs[0])
        }
        for boxes in tables:
            if boxes.rows.shape[1] < 4 or not (candidate := _as_boxes(trace, size, boxes.from_channel(0, 4))):
                continue
            if boxes.rows.shape[1] > 4:
                yield from _with_scores_in_table(trace, candidate, boxes, classes)
                continue
            for scores in sorted(tables, key=lambda table: table.span.output not in activations):
                if scores.span.output == boxes.span.output or len(scores.rows) != len(boxes.rows):
                    continue
                if activation := activations.get(scores.span.output) or _activation_of(scores.rows):
                    yield from _with_scores(trace, candidate, scores, activation)


def _as_boxes(trace: DecodeTrace, size: Size, boxes: Table) -> HeadCandidate | None:
    """Return a candidate without its scores, if the four columns look like boxes on the input."""
    first, second = boxes.rows[:, :2], boxes.rows[:, 2:]
    ordered = (second >= first).all(axis=1).mean() > 0.95 and trace.made_by(boxes.span.output) != "Sigmoid"
    coding: BoxCoding = "xyxy" if ordered else "cxcywh"
    centres = (first + second) / 2 if ordered else first
    if not np.isfinite(boxes.rows).all() or (not ordered and (second < 0).mean() > 0.05):
        return None
    queries = _are_queries(trace, centres)
    y_first = not queries and _travel_ratio(centres) > 1.5
    unit = size if np.quantile(centres, 0.95) < 1.5 else (1, 1)
    low, high = np.quantile(centres[:, ::-1] if y_first else centres, (0.02, 0.98), axis=0) * unit / size
    # Priors cover the whole input; queries need only lie on it.
    if low.min() < -0.15 or high.max() > 1.15 or (not queries and (low.max() > 0.3 or high.min() < 0.7)):
        return None
    level = Level(len(boxes.rows), 1, (float(unit[0]), float(unit[1])), boxes.span, boxes.span)
    head = Head("DETR" if queries else "SSD", 1, (level,), coding, iou=None if queries else 0.5, y_first=y_first)
    return HeadCandidate(head, "read" if ordered and not queries else "assumed")


def _are_queries(trace: DecodeTrace, centres: Floats) -> bool:
    """Tell queries, which are few, come from layers on a list and lie in no order, from priors on feature maps."""
    shapes = [trace.values[name].shape for name in trace.layer_outputs]
    listed = any(shape[-2:-1] == (len(centres),) for shape in shapes)
    return listed and len(centres) <= _MOST_QUERIES and 1 / 3 < _travel_ratio(centres) < 3


def _travel_ratio(centres: Floats) -> float:
    """Return how far the second coordinate travels down the table, over how far the first does.

    Priors are listed row by row, so x travels further than y.
    """
    if (blocks := len(centres) // _NEIGHBOURS) < _NEIGHBOURS:
        return 1
    path = centres[: blocks * _NEIGHBOURS].reshape(blocks, _NEIGHBOURS, 2).mean(axis=1)
    first, second = np.abs(np.diff(path / np.ptp(centres, axis=0).clip(1e-6), axis=0)).sum(axis=0) + 1e-6
    return float(second / first)


def _activation_of(rows: Floats) -> Activation | None:
    if rows.min() >= 0 and rows.max() <= 1:
        return "none"
    best = np.median(rows.max(axis=1))
    if best > 0 and _backgrounds(rows, _MAJORITY):
        return "softmax"
    return "sigmoid" if best < 0 else None


def _backgrounds(rows: Floats, share: float) -> list[_End]:
    """List which of the first and last channel is the largest in this share of the rows, the likelier first."""
    winners = rows.argmax(axis=1)
    wins: dict[_End, float] = {"before": (winners == 0).mean(), "after": (winners == rows.shape[1] - 1).mean()}
    return [end for end in sorted(wins, key=lambda end: -wins[end]) if wins[end] >= share and rows.shape[1] > 1]


def _with_scores(
    trace: DecodeTrace, candidate: HeadCandidate, scores: Table, activation: Activation
) -> Iterator[HeadCandidate]:
    def with_classes(head: Head, first: int, classes: int) -> HeadCandidate:
        level = replace(head.levels[0], scores=replace(scores.span, channel=scores.span.channel + first))
        return replace(candidate, head=replace(head, classes=classes, levels=(level,)))

    head, channels = replace(candidate.head, activation=activation), scores.rows.shape[1]
    if activation != "softmax" and not (channels > 1 and np.allclose(scores.rows.sum(axis=1), 1, atol=1e-3)):
        yield with_classes(head, 0, channels)
        return
    if head.iou is None:  # a query stands for one object
        head = replace(head, multi_label=False)
    # A graph with a top-k or an NMS shows which channel it drops, so the verifier can try both.
    for end in _backgrounds(scores.rows, 0 if trace.selected else _MAJORITY):
        background = end if activation == "softmax" else None
        yield with_classes(replace(head, background=background), int(end == "before"), channels - 1)


def _with_scores_in_table(
    trace: DecodeTrace, candidate: HeadCandidate, table: Table, classes: int | None
) -> Iterator[HeadCandidate]:
    """Yield the heads for a table in which each box is followed by perhaps its objectness, and its class scores."""
    width = table.rows.shape[1]
    objectness = _has_objectness(trace, width, classes)
    if objectness is None or not _always_probabilities(trace, table):
        return
    head, (level,) = candidate.head, candidate.head.levels
    if head.iou:
        head = replace(head, family="YOLO", iou=0.6 if objectness else 0.7)
    if objectness:
        level = replace(level, scores=table.from_channel(5).span, objectness=table.from_channel(4).span)
        yield replace(candidate, head=replace(head, classes=width - 5, levels=(level,), activation="none"))
    else:
        yield from _with_scores(trace, replace(candidate, head=head), table.from_channel(4), "none")


def _has_objectness(trace: DecodeTrace, width: int, classes: int | None) -> bool | None:
    """Tell from the last layers' channel counts whether a row of this width has an objectness. None: they do not say.

    A head with objectness has one layer for whole rows, or a layer with one channel beside the layer for the classes.
    """
    shapes = [trace.values[name].shape for name in trace.layer_outputs]
    channels = {shape[1] if len(shape) == 4 else shape[-1] for shape in shapes}
    if width == 5 or classes in (width - 4, width - 5):
        return width > 5 and classes == width - 5
    if width - 4 in channels:
        return False
    coupled = all(count % width == 0 and count > width for count in channels)
    return True if channels and (coupled or {1, width - 5} <= channels) else None


def _always_probabilities(trace: DecodeTrace, table: Table) -> bool:
    """Tell whether the columns after the box stay from 0 to 1 whatever the layers give, which an angle does not."""
    random, name = np.random.default_rng(0), table.span.output
    if name in trace.layer_outputs:
        return False
    noise = {source: random.normal(0, 4, trace.values[source].shape) for source in trace.sources_of([name])}
    value = trace.extract((), [name]).run_feed(trace.values | noise)[name].reshape(trace.values[name].shape)
    scores = value[..., 4:] if table.span.channels_last else value[..., 4:, :]
    return bool(scores.min() >= 0 and scores.max() <= 1)
