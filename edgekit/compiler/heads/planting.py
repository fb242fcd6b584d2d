"""Proving a head: objects are planted in its raw tensors, and the graph's own tail must report each one alike.

This needs no frames and no trained weights, and it works through any top-k or NMS in the tail.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import Head, Level, Span
from edgekit.compiler.heads.extras import as_reported
from edgekit.compiler.heads.reading import tensors_of
from edgekit.compiler.heads.tail import Tail
from edgekit.errors import InferenceError
from edgekit.tasks.detection.decode import Floats, level_boxes, level_scores, table_of

_NOTHING = 20.0  # the size of a logit that leaves no doubt
_SCORE_TOLERANCE = 2e-5
_PIXEL_TOLERANCE = 0.02
_EXTRA_TOLERANCE = 2e-3
_MOST_LOOKALIKES = 64
_TRIAL_ANCHOR = 256.0
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


class Planted(NamedTuple):
    xyxy: Floats
    rows: list[tuple[Floats, int]]  # each output row that holds the object's score and class, and its table's length
    extra: Floats | None = None  # the mask coefficients, keypoints or angle that such a row must hold too


class DecodeVerifier:
    def __init__(self, tail: Tail, size: tuple[int, int], outputs: Sequence[str]) -> None:
        self._tail, self._outputs = tail, outputs
        self._frame = np.array(size * 2, np.float32)
        self._sessions: dict[frozenset[str], Session] = {}
        self._random = np.random.default_rng(0)

    def confirm(self, head: Head) -> Head | None:
        """The head with its anchors and its way of selecting filled in, or None if the tail decodes otherwise."""
        levels: list[Level] = []
        length = 0
        for level in head.levels:
            if head.coding == "yolov5":
                if (anchor := self._fit_anchor(head, level)) is None:
                    return None
                level = replace(level, anchor=anchor)
            for class_id in (head.classes - 1, 0, int(self._random.integers(head.classes))):
                if not (length := self._reported(self._plant(head, level, class_id))):
                    return None
            levels.append(level)
        head = replace(head, levels=tuple(levels))
        # No operator suppresses oriented boxes, so a graph that does compares their overlaps with a threshold itself.
        if "NonMaxSuppression" in self._tail.operators or (head.oriented and self._tail.operators & _COMPARING):
            return replace(head, iou=self._tail.nms_iou or head.iou or 0.7)
        if not self._tail.selected or (head.iou and length >= head.cells):
            return head
        runner_up = self._plant(head, levels[0], 0, beaten=True) if head.classes > 1 else None
        return replace(head, iou=None, top_k=length, multi_label=bool(runner_up and self._reported(runner_up)))

    def _reported(self, planted: Planted) -> int:
        """The length of the output table that holds the planted box, or 0."""
        wanted = np.stack([planted.xyxy, planted.xyxy.clip(0, self._frame)])[:, None]
        for row, length in planted.rows:
            if (np.abs(self._boxes_in(row) - wanted).max(axis=2) < _PIXEL_TOLERANCE).any() and _has_run(
                row, planted.extra
            ):
                return length
        return 0

    def _fit_anchor(self, head: Head, level: Level) -> tuple[float, float] | None:
        middle = level.rows // 2 * level.columns + level.columns // 2
        trial, rows, _ = self._plant(head, replace(level, anchor=(_TRIAL_ANCHOR, _TRIAL_ANCHOR)), 0, middle)
        for row, _ in rows:
            boxes = self._boxes_in(row)
            centred = np.abs(boxes[:, :2] + boxes[:, 2:] - trial[:2] - trial[2:]).max(axis=1) < _PIXEL_TOLERANCE
            for box in boxes[centred]:
                width, height = _TRIAL_ANCHOR * (box[2:] - box[:2]) / (trial[2:] - trial[:2])
                return float(f"{width:.5g}"), float(f"{height:.5g}")
        return None

    def _boxes_in(self, row: Floats) -> Floats:
        """Every four neighbouring values, as corners, in each form and unit that exporters use."""
        if len(row) < 4:
            return np.empty((0, 4), np.float32)
        fours = sliding_window_view(row, 4)
        fours = np.concatenate([fours, fours[:, [1, 0, 3, 2]]])
        first, second = fours[:, :2], fours[:, 2:]
        forms: list[tuple[Any, Any]] = [
            (first, second),
            (first - second / 2, first + second / 2),
            (first, first + second),
        ]
        boxes = np.concatenate([np.concatenate(form, axis=1) for form in forms])
        return np.concatenate([boxes, boxes * self._frame])

    def _plant(self, head: Head, level: Level, class_id: int, cell: int | None = None, beaten: bool = False) -> Planted:
        """Run the tail on an empty scene with one object. If `beaten`, the box scores higher for another class."""
        cells = np.array([self._random.integers(level.cells) if cell is None else cell])
        raw = self._empty_scene(head)

        def put(span: Span, channel: int, values: Any) -> None:
            start = span.channel + channel
            table_of(raw[span.output], span)[start : start + np.size(values), span.cell + cells[0]] = values

        sure = self._random.uniform(0.75, 0.9, 2).tolist()
        if head.activation != "none":
            sure = [np.log(score / (1 - score)) + _NOTHING * (head.activation == "softmax") for score in sure]
        put(level.box, 0, self._box_channels(head, level))
        put(level.scores, class_id, sure[0])
        if beaten:
            put(level.scores, class_id + 1, sure[0] + 0.05)
        if level.objectness:
            put(level.objectness, 0, sure[1])
        extra = self._random.uniform(0.3, 1.2, head.extras.channels).astype(np.float32) if head.extras else None
        if level.extra:
            put(level.extra, 0, extra)
        try:
            tables = self._run(raw)
        except InferenceError:
            tables = []
        scores, labelled = level_scores(raw, head, level, cells)[0], bool(self._tail.selected)
        rows = list(_rows_with(tables, scores, class_id, labelled))
        if level.objectness:  # the graph may leave the multiplying to its user
            alone = level_scores(raw, head, replace(level, objectness=None), cells)[0]
            objectness = scores[class_id] / alone[class_id]
            rows += [found for found in _rows_with(tables, alone, class_id, labelled) if _holds(found[0], objectness)]
        xyxy = level_boxes(raw, head, level, cells)[0]
        if extra is not None:
            xyxy, extra = as_reported(head, level, cells[0], xyxy, extra)
        return Planted(xyxy, rows, extra)

    def _empty_scene(self, head: Head) -> dict[str, Floats]:
        raw = {name: self._one_image(name).copy() for name in tensors_of(head)}
        for level in head.levels:
            for span, channels in head.spans(level)[1 : 3 if level.objectness else 2]:
                table = table_of(raw[span.output], span)[span.channel + channels.start : span.channel + channels.stop]
                table[:] = 0 if head.activation == "none" else -_NOTHING
                if head.background:
                    table[0 if head.background == "before" else -1] = _NOTHING
        return raw

    def _box_channels(self, head: Head, level: Level) -> NDArray[Any]:
        if head.bins > 1:
            return (self._random.normal(0, 1, (4, head.bins)) - 0.4 * np.arange(head.bins)).ravel()
        if head.coding in ("xyxy", "cxcywh"):
            # Read in the other form, these are a box too, and a different one.
            share = self._random.uniform((0.2, 0.2, 0.3, 0.3), (0.25, 0.25, 0.4, 0.4))
            return share * self._frame / (level.stride * 2)
        return self._random.uniform(0.3, 1.2, 4) * (-1 if head.coding == "yolov5" else 1)

    def _one_image(self, name: str) -> Floats:
        value = self._tail.values[name]
        return value[0] if value.ndim > 2 else value

    def _run(self, raw: dict[str, Floats]) -> list[Floats]:
        """The first image's outputs as tables, each both ways round."""
        if (cut := frozenset(raw)) not in self._sessions:
            self._sessions[cut] = self._tail.session(cut, self._outputs)
        session, values = self._sessions[cut], self._tail.values
        feed = values | {name: np.broadcast_to(value, values[name].shape).copy() for name, value in raw.items()}
        # Noise in what the head leaves out shows whether the boxes depend on it, as they would on an angle.
        for name in set(self._tail.roots).intersection(session.inputs).difference(raw):
            feed[name] = values[name] + self._random.uniform(0.5, 1)
        tables = []
        for output in session.run(feed).values():
            table = np.asarray(output, np.float32)
            table = np.atleast_2d((table[0] if table.shape[:1] == (self._tail.batch,) else table).squeeze())
            if table.ndim == 2:
                tables += [table, table.T]
        return tables


def _rows_with(tables: list[Floats], scores: Floats, class_id: int, labelled: bool) -> Iterator[tuple[Floats, int]]:
    """Rows that hold this score with its class number, or in its place among the scores of all classes."""
    labels = (class_id, class_id + 1) if labelled else ()  # some exports count from 1
    for table in tables:
        hits = np.flatnonzero((np.abs(table - scores[class_id]) < _SCORE_TOLERANCE).any(axis=1))
        for index in hits[:_MOST_LOOKALIKES]:
            row = np.concatenate([other[index] for other in tables if len(other) == len(table)])
            places = np.flatnonzero(np.abs(row - scores[class_id]) < _SCORE_TOLERANCE) - class_id
            in_place = any(0 <= at <= len(row) - len(scores) and _same(row[at:], scores) for at in places)
            if in_place or np.isin(labels, row).any():
                yield row, len(table)


def _same(row: Floats, scores: Floats) -> bool:
    return bool(np.abs(row[: len(scores)] - scores).max() < _SCORE_TOLERANCE)


def _has_run(row: Floats, values: Floats | None) -> bool:
    if values is None or len(values) > len(row):
        return values is None
    return bool((np.abs(sliding_window_view(row, len(values)) - values).max(axis=1) < _EXTRA_TOLERANCE).any())


def _holds(row: Floats, value: float) -> bool:
    return bool((np.abs(row - value) < _SCORE_TOLERANCE).any())
