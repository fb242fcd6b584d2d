"""Cutting a graph at the tensors that its head reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgekit.bundle import Head, Span
from edgekit.compiler.heads.reading import HeadCandidate, tensors_of
from edgekit.compiler.heads.tail import Tail
from edgekit.compiler.importer.structure import needed, with_graph


def cut_for(tail: Tail, reading: HeadCandidate) -> tuple[onnx.ModelProto, Head]:
    """The graph up to the head's tensors, each given a batch axis and x before y where it lacks them."""
    head, nodes = reading.head, list(tail.model.graph.node)
    shapes = {name: tail.values[name].shape for name in tensors_of(head)}

    def append(op_type: str, name: str, operand: Sequence[int], **attributes: Any) -> str:
        """Pass one of the head's tensors through one more node."""
        nonlocal head
        made, constant = f"{name}.{op_type.lower()}", numpy_helper.from_array(np.array(operand, np.int64))
        nodes.append(helper.make_node("Constant", [], [f"{made}.operand"], value=constant))
        nodes.append(helper.make_node(op_type, [name, f"{made}.operand"], [made], **attributes))
        head, shapes[made] = _renamed(head, name, made), shapes.pop(name)
        return made

    for name in [name for name, shape in shapes.items() if len(shape) == 2]:
        made = append("Unsqueeze", name, [0])
        shapes[made] = (1, *shapes[made])
    if reading.y_first:
        box = head.levels[0].box
        channels, _ = box.table_shape(shapes[box.output][1:])
        append("Gather", box.output, [1, 0, 3, 2, *range(4, channels)], axis=-1 if box.channels_last else 1)
    outputs = {name: shapes[name] for name in tensors_of(head)}
    if head.extras and head.extras.prototypes:
        outputs[head.extras.prototypes] = tail.values[head.extras.prototypes].shape
    return cut_at(tail.model, nodes, outputs), head


def cut_at(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], shapes: dict[str, tuple[int, ...]]
) -> onnx.ModelProto:
    axis = model.graph.input[0].type.tensor_type.shape.dim[0]
    outputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (axis.dim_value or axis.dim_param, *shape[1:]))
        for name, shape in shapes.items()
    ]
    return with_graph(model, needed(nodes, shapes), model.graph.input, outputs)


def _renamed(head: Head, old: str, new: str) -> Head:
    def moved(span: Span) -> Span:
        return replace(span, output=new) if span.output == old else span

    return replace(head, levels=tuple(level.with_spans(moved) for level in head.levels))
