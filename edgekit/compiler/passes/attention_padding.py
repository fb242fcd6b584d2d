"""Keeping the padding in view of a network's attention, when the input is cut down to the frame.

Attention over the image spreads each cell's weight over all cells, those of the padding included. Without them the
picture gets their share, which changes every cell. So their keys and values are put back, as constants.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgekit import graphs
from edgekit.bundle import Recipe
from edgekit.compiler.network import Network
from edgekit.compiler.synthetic import generated_for
from edgekit.errors import ModelError

_Operand = tuple[ir.Node, int, int]
"""A MatMul, the position of its keys or values, and their axis that runs over the cells."""


def resized_softmaxes(before: Network, after: Network) -> dict[str, int]:
    """Return the Softmaxes whose axis has another length in `after`: each one's output, and its length before."""
    softmaxes = (node for node in before.model.graph if graphs.is_op(node, "Softmax"))
    if not (axes := {str(node.outputs[0].name): node.attributes.get_int("axis", -1) for node in softmaxes}):
        return {}
    sample = generated_for(before.spec)[:1]
    old, new = (one.extract(axes).run_feed(one.feed(sample)) for one in (before, after))
    return {name: old[name].shape[at] for name, at in axes.items() if old[name].shape[at] != new[name].shape[at]}


def restore_padding(before: Network, after: Network, frame: tuple[int, int]) -> Network:
    """Give each attention of a fitted network the keys and values that the removed padding has in the old one.

    They are taken beside a generated picture, since the padding's cells see the picture too.
    Raises ModelError for a Softmax over the image that is no plain attention.
    """
    if not (lengths := resized_softmaxes(before, after)):
        return after
    model, old, new = graphs.edit(after.model), before.spec.recipes[0], after.spec.recipes[0]
    softmaxes = [node for node in model.graph if node.outputs[0].name in lengths]
    operands = [(node, one) for node in softmaxes for one in _keys_and_values(node)]
    part = before.extract(str(graphs.given_inputs(matmul)[index].name) for _, (matmul, index, _) in operands)
    old_values = part.run_feed(before.feed(generated_for(before.spec, [frame])))
    for softmax, (matmul, index, axis) in operands:
        value = graphs.given_inputs(matmul)[index]
        removed = _removed_cells(softmax, lengths[str(softmax.outputs[0].name)], old, new, frame)
        matmul.replace_input_with(index, _extended(value, old_values[str(value.name)].compress(removed, axis), axis))
    return replace(after, model=graphs.finish(model))


def _keys_and_values(softmax: ir.Node) -> tuple[_Operand, _Operand]:
    """Find the operands of softmax(scale * queries @ keys) @ values, whose last product may be transposed."""
    logits, weights = graphs.given_inputs(softmax)[0], softmax.outputs[0]
    rank = len(graphs.sizes(weights) or ())
    while _only_reader(logits) and (node := logits.producer()) and _scales(node):
        logits = graphs.given_inputs(node)[0]
    first, second = logits.producer(), _only_reader(weights)
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if transposed := bool(
        second and second.op_type == "Transpose" and [*second.attributes.get_ints("perm", ())] == swap
    ):
        assert second
        second = _only_reader(weights := second.outputs[0])
    if not (first and second and first.op_type == second.op_type == "MatMul" and _only_reader(logits)):
        raise _refusal(softmax)
    if softmax.attributes.get_int("axis", -1) not in (-1, rank - 1) or second.inputs[transposed] is not weights:
        raise _refusal(softmax)
    return (first, 1, -1), (second, 0, -1) if transposed else (second, 1, -2)


def _scales(node: ir.Node) -> bool:
    return graphs.is_op(node, "Mul", "Div") and (scale := graphs.operand(node, 1)) is not None and scale.size == 1


def _only_reader(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _removed_cells(softmax: ir.Node, cells: int, old: Recipe, new: Recipe, frame: tuple[int, int]) -> NDArray[np.bool_]:
    """Tell for each cell of the old grid, row by row, whether the new input leaves it out."""
    stride = max(1, round(math.sqrt(old.width * old.height / cells)))
    removed = np.ones((old.height // stride, old.width // stride), bool)
    left, top = (
        round((was - now) / stride) for was, now in zip(old.place(*frame)[:2], new.place(*frame), strict=False)
    )
    removed[top : top + new.height // stride, left : left + new.width // stride] = False
    if (removed.size, (~removed).sum()) != (cells, (graphs.sizes(softmax.outputs[0]) or (0,))[-1]):
        raise _refusal(softmax)
    return removed.ravel()


def _extended(value: ir.Value, constants: NDArray[Any], axis: int) -> ir.Value:
    """Append constants along an axis. Unlike a Concat, a Pad and an Add take any batch."""
    margins = np.zeros((2, constants.ndim), np.int64)
    margins[1, axis] = constants.shape[axis]
    leading = np.zeros((constants.ndim, 2), np.int64)
    leading[axis, 0] = (graphs.sizes(value) or ())[axis] or 0
    op = graphs.NodeBuilder(value)
    return op.Add(op.Pad(value, margins.ravel()), np.pad(constants, leading))


def _refusal(softmax: ir.Node) -> ModelError:
    return ModelError(
        f"the Softmax {softmax.name or softmax.outputs[0].name!r} weighs the whole image, padding included, and is no"
        " plain attention, to which the padding could be given back"
    )
