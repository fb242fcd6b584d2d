"""The model that a server runs: a detector with its normalisation and decoding inside, in standard operators."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from edgekit import graphs
from edgekit.bundle import Head, Level, ModelSpec, Span
from edgekit.defaults import MAX_DETECTIONS
from edgekit.layers.functions import Builder

INPUT = "pixels"
# The names and meaning of TensorFlow's detection API, which DeepStream has a stock parser for.
SCORES, CLASSES, BOXES = "detection_scores", "detection_classes", "detection_boxes"

_OUTPUTS = SCORES, CLASSES, BOXES
_CANDIDATES = 3000  # TensorRT's TopK stops at 3,840

_SpanReader = Callable[[Span, Level, range], Value]


def build_serving_model(network: ir.Model, spec: ModelSpec, conf: float | None) -> ir.Model:
    """Build a model from NCHW pixels, 0 to 255, to rows of scores, classes and boxes, best first.

    With `conf`, NMS is inside too, and the rows that it drops score 0.
    """
    assert spec.head
    head, recipe, model = spec.head, spec.recipes[0], network.clone()
    graph, op = model.graph, Builder(prefix="edgekit/")
    [image] = graphs.model_inputs(model)
    batch = (graphs.sizes(image) or [None])[0] or "batch"
    pixels = ir.val(INPUT, ir.DataType.FLOAT, (batch, recipe.channels, recipe.height, recipe.width))
    gain, bias = np.array(recipe.gain_and_bias, float).T[..., None, None]
    tensor = op.Add(op.Mul(pixels, gain), bias)
    tensor = tensor if recipe.layout == "nchw" else op.Transpose(tensor, perm=[0, 2, 3, 1])
    graphs.replace_value(image, op.Cast(tensor, to=image.dtype))

    read = partial(_read_span, op, {value.name: value for value in graph.outputs})
    scores = op.Concat(*(_scores(op, read, head, level) for level in head.levels), axis=1)
    corners = op.Concat(*(_corners(op, read, head, level) for level in head.levels), axis=1)
    boxes = op.Gather(op.Div(corners, np.array([recipe.width, recipe.height] * 2, float)), [1, 0, 3, 2], axis=2)
    results, rows = _best(op, head, scores, boxes)
    if conf is not None and head.iou is not None:
        rows = min(rows, MAX_DETECTIONS)
        results = _suppress(op, head, results, conf, rows)

    for value, name in zip(results, _OUTPUTS, strict=True):
        value.name = name
        graphs.set_type(value, np.float32, (batch, rows, 4) if name == BOXES else (batch, rows))
    graph.extend(op.nodes)
    graph.inputs[:], graph.outputs[:] = [pixels], results
    return graphs.finish(model)


def _read_span(op: Builder, outputs: Mapping[str | None, Value], span: Span, level: Level, channels: range) -> Value:
    """Return some channels of a span as FP32 [batch, cells, channels]."""
    output = outputs[span.output]
    width, cells = span.table_shape([size or 0 for size in (graphs.sizes(output) or ())[1:]])
    table = op.Reshape(op.to_float(output), [0, cells, width] if span.channels_last else [0, width, cells])
    table = table if span.channels_last else op.Transpose(table, perm=[0, 2, 1])
    starts = [span.cell, span.channel + channels.start]
    ends = [span.cells(level.cells).stop, span.channel + channels.stop]
    return op.Slice(table, starts, ends, [1, 2], [span.step, 1])


def _scores(op: Builder, read: _SpanReader, head: Head, level: Level) -> Value:
    raw = read(level.scores, level, head.score_channels)
    activate = op.Identity if head.activation == "none" else op.Sigmoid
    if head.activation == "softmax":
        first = -head.score_channels.start
        scores = op.part(op.Softmax(raw, axis=2), 2, first, first + head.classes)
    else:
        scores = activate(raw)
    if level.objectness:
        factors = scores, activate(read(level.objectness, level, range(1)))
        powers = zip(factors, head.exponents, strict=True)
        return op.Mul(*(one if power == 1 else op.Pow(op.Relu(one), float(power)) for one, power in powers))
    if head.peaks:
        heat = op.Reshape(op.Transpose(raw, perm=[0, 2, 1]), [0, head.classes, level.rows, level.columns])
        highest = op.Reshape(op.MaxPool(heat, kernel_shape=[3, 3], pads=[1] * 4), [0, head.classes, level.cells])
        return op.Mul(scores, op.to_float(op.Equal(raw, op.Transpose(highest, perm=[0, 2, 1]))))
    return scores


def _corners(op: Builder, read: _SpanReader, head: Head, level: Level) -> Value:
    raw = read(level.box, level, range(2 if level.size else 4 * head.bins))
    if level.size:
        raw = op.Concat(raw, read(level.size, level, range(2)), axis=2)
    if head.y_first:
        raw = op.Gather(raw, [1, 0, 3, 2], axis=2)
    if head.bins > 1:  # DFL
        probabilities = op.Softmax(op.Reshape(raw, [0, level.cells, 4, head.bins]), axis=3)
        raw = op.ReduceSum(op.Mul(probabilities, np.arange(head.bins, dtype=float)), [3], keepdims=0)
    first, second, stride = op.part(raw, 2, 0, 2), op.part(raw, 2, 2, 4), np.array(level.stride, float)
    grid = np.stack(np.divmod(np.arange(level.cells), level.columns)[::-1], axis=1).astype(float)
    if head.coding in ("xyxy", "ltrb"):
        if head.coding == "ltrb":
            first, second = op.Sub(grid + head.cell_offset, first), op.Add(grid + head.cell_offset, second)
        return op.Concat(op.Mul(first, stride), op.Mul(second, stride), axis=2)
    anchor = np.array(level.anchor, float)
    if head.coding == "yolov5":
        centre, root = op.Add(op.Mul(op.Sigmoid(first), 2.0), grid - 0.5), op.Sigmoid(second)
        half = op.Mul(op.Mul(root, root), 2 * anchor)
    elif head.coding == "yolox":
        centre, half = op.Add(first, grid), op.Mul(op.Exp(second), stride / 2)
    elif head.coding == "ssd":
        centre = op.Add(op.Mul(first, head.variances[0] * anchor / stride), grid + head.cell_offset)
        half = op.Mul(op.Exp(op.Mul(second, float(head.variances[1]))), anchor / 2)
    elif head.coding == "centernet":
        centre, half = op.Add(op.Mul(first, anchor / stride), grid + head.cell_offset), op.Mul(second, anchor / 2)
    elif head.coding == "yolov3":
        centre, half = op.Add(op.Sigmoid(first), grid), op.Mul(op.Exp(second), anchor / 2)
    elif head.coding == "fastestdet":
        centre, half = op.Add(op.Tanh(first), grid), op.Mul(op.Sigmoid(second), anchor / 2)
    else:
        assert head.coding == "cxcywh"
        centre, half = first, op.Mul(second, stride / 2)
    centre = op.Mul(centre, stride)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=2)


def _best(op: Builder, head: Head, scores: Value, boxes: Value) -> tuple[list[Value], int]:
    """Return the best candidates' scores, classes and boxes, and how many there are."""
    per_cell = head.classes if head.multi_label else 1
    rows = min(head.cells * per_cell, _CANDIDATES if head.iou is not None else head.top_k or MAX_DETECTIONS)
    if head.multi_label:
        best, pairs = op.node("TopK", [op.Reshape(scores, [0, -1]), [rows]], 2)
        cells = op.Div(pairs, head.classes)
        classes = op.Sub(pairs, op.Mul(cells, head.classes))
    else:
        tops, choices = (op.Reshape(one, [0, -1]) for one in op.node("TopK", [scores, [1]], 2))
        best, cells = op.node("TopK", [tops, [rows]], 2)
        classes = op.GatherElements(choices, cells, axis=1)
    return [best, op.to_float(classes), _take_boxes(op, boxes, cells)], rows


def _suppress(op: Builder, head: Head, results: list[Value], conf: float, rows: int) -> list[Value]:
    scores, classes, boxes = results
    by_class = op.Unsqueeze(scores, [1])
    if not head.class_agnostic:
        own_class = op.Equal(op.Unsqueeze(classes, [1]), np.arange(head.classes, dtype=float)[:, None])
        by_class = op.Mul(op.to_float(own_class), by_class)
    kept = op.Gather(op.NonMaxSuppression(boxes, by_class, [rows], [head.iou], [float(conf)]), [0, 2], axis=1)
    survivors = op.ScatterND(op.Mul(scores, 0.0), kept, op.GatherND(scores, kept))
    best, order = op.node("TopK", [survivors, [rows]], 2)
    return [best, op.GatherElements(classes, order, axis=1), _take_boxes(op, boxes, order)]


def _take_boxes(op: Builder, boxes: Value, rows: Value) -> Value:
    return op.GatherElements(boxes, op.Tile(op.Unsqueeze(rows, [2]), [1, 1, 4]), axis=1)
