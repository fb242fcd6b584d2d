"""The network with its normalisation and its head inside, in standard operators."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgekit.bundle import Head, Level, ModelSpec, Recipe, Span
from edgekit.layers.functions import Builder

INPUT = "pixels"
# The names and meaning of TensorFlow's detection API, which DeepStream has a stock parser for.
SCORES, CLASSES, BOXES = "detection_scores", "detection_classes", "detection_boxes"

_OUTPUTS = SCORES, CLASSES, BOXES
_CANDIDATES = 3000  # TensorRT's TopK stops at 3,840
_DETECTIONS = 300


def self_contained(network: onnx.ModelProto, spec: ModelSpec, conf: float | None) -> onnx.ModelProto:
    """From NCHW pixels, 0 to 255, to rows that are best first. With `conf`, NMS is inside and dropped rows score 0."""
    assert spec.head
    head, recipe = spec.head, spec.recipes[0]
    names = (f"edgekit/{number}" for number in itertools.count())
    before, op = Builder(names), Builder(names)
    model = onnx.ModelProto()
    model.CopyFrom(network)
    graph = model.graph
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    _normalise(before, recipe, graph.input[0].type.tensor_type.elem_type)

    shapes = {one.name: [dim.dim_value for dim in one.type.tensor_type.shape.dim[1:]] for one in graph.output}
    tables = _Tables(op, shapes)
    scores = op.Concat(*(_scores(op, tables, head, level) for level in head.levels), axis=1)
    corners = op.Concat(*(_corners(op, tables, head, level) for level in head.levels), axis=1)
    boxes = op.Gather(op.Div(corners, np.array([recipe.width, recipe.height] * 2, float)), [1, 0, 3, 2], axis=2)
    results, rows = _best(op, head, scores, boxes)
    if conf is not None and head.iou is not None:
        rows = min(rows, _DETECTIONS)
        results = _suppressed(op, head, results, conf, rows)

    named = [helper.make_node("Identity", [result], [name]) for result, name in zip(results, _OUTPUTS, strict=True)]
    nodes = [*before.nodes, *graph.node, *op.nodes, *named]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    size = batch, recipe.channels, recipe.height, recipe.width
    graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, size))
    for name in _OUTPUTS:
        graph.output.append(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, (batch, rows, 4)[: 2 + (name == BOXES)])
        )
    return model


def _normalise(op: Builder, recipe: Recipe, element_type: int) -> None:
    gain, bias = np.array(recipe.gain_and_bias, float).T[..., None, None]
    tensor = op.Add(op.Mul(INPUT, gain), bias)
    op.Cast(tensor if recipe.layout == "nchw" else op.Transpose(tensor, perm=[0, 2, 3, 1]), to=element_type)
    op.nodes[-1].output[0] = recipe.input


class _Tables:
    """Reads spans as FP32 [batch, cells, channels]."""

    def __init__(self, op: Builder, shapes: dict[str, list[int]]) -> None:
        self._op, self._shapes = op, shapes

    def read(self, span: Span, level: Level, channels: range) -> str:
        op, (width, cells) = self._op, span.table_shape(self._shapes[span.output])
        table = op.Reshape(op.to_float(span.output), [0, cells, width] if span.channels_last else [0, width, cells])
        table = table if span.channels_last else op.Transpose(table, perm=[0, 2, 1])
        starts = [span.cell, span.channel + channels.start]
        return op.Slice(table, starts, [span.cell + level.cells, span.channel + channels.stop], [1, 2])


def _scores(op: Builder, tables: _Tables, head: Head, level: Level) -> str:
    raw = tables.read(level.scores, level, head.score_channels)
    if head.activation == "softmax":
        first = -head.score_channels.start
        return op.part(op.Softmax(raw, axis=2), 2, first, first + head.classes)
    activate = op.Sigmoid if head.activation == "sigmoid" else op.Identity
    if level.objectness:
        return op.Mul(activate(raw), activate(tables.read(level.objectness, level, range(1))))
    return activate(raw)


def _corners(op: Builder, tables: _Tables, head: Head, level: Level) -> str:
    raw = tables.read(level.box, level, range(4 * head.bins))
    if head.bins > 1:
        shares = op.Softmax(op.Reshape(raw, [0, level.cells, 4, head.bins]), axis=3)
        raw = op.ReduceSum(op.Mul(shares, np.arange(head.bins, dtype=float)), [3], keepdims=0)
    first, second, stride = op.part(raw, 2, 0, 2), op.part(raw, 2, 2, 4), np.array(level.stride, float)
    grid = np.stack(np.divmod(np.arange(level.cells), level.columns)[::-1], axis=1).astype(float)
    if head.coding in ("xyxy", "ltrb"):
        if head.coding == "ltrb":
            first, second = op.Sub(grid + head.cell_offset, first), op.Add(grid + head.cell_offset, second)
        return op.Concat(op.Mul(first, stride), op.Mul(second, stride), axis=2)
    if head.coding == "yolov5":
        centre, root = op.Add(op.Mul(op.Sigmoid(first), 2.0), grid - 0.5), op.Sigmoid(second)
        half = op.Mul(op.Mul(root, root), 2 * np.array(level.anchor, float))
    elif head.coding == "yolox":
        centre, half = op.Add(first, grid), op.Mul(op.Exp(second), stride / 2)
    else:
        centre, half = first, op.Mul(second, stride / 2)
    centre = op.Mul(centre, stride)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=2)


def _best(op: Builder, head: Head, scores: str, boxes: str) -> tuple[list[str], int]:
    """The best candidates' scores, classes and boxes, and how many there are."""
    per_cell = head.classes if head.multi_label else 1
    rows = min(head.cells * per_cell, _CANDIDATES if head.iou is not None else head.top_k or _DETECTIONS)
    if head.multi_label:
        best, pairs = op.node("TopK", [op.Reshape(scores, [0, -1]), [rows]], 2)
        cells = op.Div(pairs, head.classes)
        classes = op.Sub(pairs, op.Mul(cells, head.classes))
    else:
        tops, choices = (op.Reshape(one, [0, -1]) for one in op.node("TopK", [scores, [1]], 2))
        best, cells = op.node("TopK", [tops, [rows]], 2)
        classes = op.GatherElements(choices, cells, axis=1)
    return [best, op.to_float(classes), _take_boxes(op, boxes, cells)], rows


def _suppressed(op: Builder, head: Head, results: list[str], conf: float, rows: int) -> list[str]:
    scores, classes, boxes = results
    own_class = op.to_float(op.Equal(op.Unsqueeze(classes, [1]), np.arange(head.classes, dtype=float)[:, None]))
    by_class = op.Mul(own_class, op.Unsqueeze(scores, [1]))
    kept = op.Gather(op.NonMaxSuppression(boxes, by_class, [rows], [head.iou], [float(conf)]), [0, 2], axis=1)
    survivors = op.ScatterND(op.Mul(scores, 0.0), kept, op.GatherND(scores, kept))
    best, order = op.node("TopK", [survivors, [rows]], 2)
    return [best, op.GatherElements(classes, order, axis=1), _take_boxes(op, boxes, order)]


def _take_boxes(op: Builder, boxes: str, rows: str) -> str:
    return op.GatherElements(boxes, op.Tile(op.Unsqueeze(rows, [2]), [1, 1, 4]), axis=1)
