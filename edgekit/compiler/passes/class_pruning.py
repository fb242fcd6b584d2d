"""Keeping only some classes, by pruning the layer that scores them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgekit import arguments, graphs
from edgekit.bundle import Head, ModelSpec, Span
from edgekit.compare.comparison import compare_arrays
from edgekit.compiler.network import Network, Results
from edgekit.compiler.passes.convolutions import Convolution
from edgekit.errors import InputError, VerificationError, option
from edgekit.tasks.detection.decode import extra_channels, level_boxes, level_scores


def class_ids(spec: ModelSpec, wanted: Iterable[str | int] | str) -> list[int]:
    """Return the ids of classes given by name or by id, in the model's order."""
    if spec.head is None or spec.head.activation == "softmax":
        raise InputError(
            f"This model's classes cannot be pruned, because each score may depend on all of them. {advice()}"
        )
    if isinstance(wanted, str):
        wanted = arguments.parse_classes(wanted, spec.names)
    ids = set(arguments.class_ids(wanted, spec.names))
    if not ids:
        raise InputError(f"{option('classes')} names no class. Name at least one, or leave it out.")
    return sorted(ids)


def advice() -> str:
    """Return what a user can do where the classes cannot be pruned."""
    return f"Convert without {option('classes')}, and pass classes= to the Detector."


def note_on_kept(names: Sequence[str]) -> str:
    """Return the note for a model whose classes were pruned to these."""
    ids = ", ".join(f"{index} {name}" for index, name in enumerate(names))
    return f"The class ids are now {ids}. An object of a removed class may be reported as a similar one that stays."


def keep_classes(network: Network, ids: Sequence[int]) -> Network:
    """Prune every other class. The classes that stay are numbered from 0."""
    head = network.spec.head
    assert head is not None
    model = graphs.edit(network.model)
    kept = _channels_read(head, ids)
    spans = {level.scores.output: level.scores for level in head.levels}
    for output in list(model.graph.outputs):
        if output.name in kept:
            _prune(model.graph, output, kept[output.name], spans[output.name].channels_last)

    def moved(span: Span, first: int = 0) -> Span:
        return replace(span, channel=kept[span.output].index(span.channel + first)) if span.output in kept else span

    levels = tuple(
        level.with_spans(lambda span: moved(span, ids[0] if any(span is at.scores for at in head.levels) else 0))
        for level in head.levels
    )
    names = tuple(network.spec.names[index] for index in ids)
    spec = network.spec.with_head(replace(head, classes=len(ids), levels=levels), names)
    return replace(network, model=graphs.finish(model), spec=spec)


@np.errstate(over="ignore")
def check_kept(before: Results, after: Results, ids: Sequence[int]) -> None:
    """Raise VerificationError unless every cell keeps its box and its scores for these classes."""
    old, new = before.network.spec.head, after.network.spec.head
    assert old is not None
    assert new is not None
    for was, now in zip(before.outputs, after.outputs, strict=True):
        every = np.arange(old.cells)
        extras = (extra_channels(was, old, every), extra_channels(now, new, every)) if old.extras else None
        if extras and not compare_arrays(*extras, rtol=1e-5, atol=0.01).passed:
            raise VerificationError(f"it changes the {old.extras}")
        for old_level, level in zip(old.levels, new.levels, strict=True):
            cells = np.arange(level.cells)
            scores = level_scores(was, old, old_level, cells)[:, ids], level_scores(now, new, level, cells)
            boxes = level_boxes(was, old, old_level, cells), level_boxes(now, new, level, cells)
            if not (compare_arrays(*scores, atol=1e-4).passed and compare_arrays(*boxes, rtol=1e-3, atol=0.05).passed):
                raise VerificationError("it changes boxes or scores")


def _channels_read(head: Head, ids: Sequence[int]) -> dict[str, list[int]]:
    """Return the channels that are still needed, for each output that holds scores."""
    read: dict[str, set[int]] = {level.scores.output: set() for level in head.levels}
    for level in head.levels:
        for span, channels in head.spans(level):
            if span.output in read:
                read[span.output].update(span.channel + index for index in (ids if span is level.scores else channels))
    return {name: sorted(channels) for name, channels in read.items()}


def _prune(graph: ir.Graph, output: ir.Value, channels: list[int], channels_last: bool) -> None:
    name, shape, axis = output.name, list(output.shape or ()), -1 if channels_last else 1
    if not channels_last and (conv := Convolution.of(output.producer())):
        pruned = conv.rebuilt("pruned", conv.node.inputs[0], conv.weights[channels], conv.bias[channels])
    else:
        pruned = graphs.NodeBuilder(output).Gather(output, channels, axis=axis)
    shape[axis] = len(channels)
    output.name, pruned.name, pruned.type, pruned.shape = f"{name}.all", name, output.type, ir.Shape(shape)
    graph.outputs[graph.outputs.index(output)] = pruned
