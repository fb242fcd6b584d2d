"""A finder only proposes. A proposal goes in once it has matched the graph's own nodes on random inputs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from edgekit.compiler.fusion.probe import SHAPE_READERS, Probe, is_chained, is_same
from edgekit.compiler.importer.structure import needed
from edgekit.errors import InferenceError
from edgekit.layers.functions import Builder, Layer


@dataclass(frozen=True)
class Proposal:
    label: str
    sources: Sequence[str]  # the tensors where the chain starts
    build: Callable[[Builder], Sequence[str]]  # the replacement's result, in one or more layouts, the cheapest first


def call(op: Builder, layer: Layer, inputs: Sequence[str], **attributes: Any) -> str:
    return op.node(layer.name, inputs, 1, domain=layer.namespace, **attributes, **layer.plugin_attributes)[0]


def shaped(op: Builder, probe: Probe, name: str, shape: Sequence[int]) -> str:
    """The tensor in a shape whose first axis follows the batch."""
    return name if probe[name].shape == tuple(shape) else op.Reshape(name, [-1, *shape[1:]])


def try_to_apply(probe: Probe, anchor: str, proposal: Proposal) -> bool:
    """Replace the last tensor, from the anchor on, that the proposal reproduces."""
    chain, ends = _chain(probe, proposal.sources, anchor)
    if not ends:
        return False
    op = Builder(f"{anchor}.{proposal.label.split()[0]}.{index}" for index in itertools.count())
    layouts = proposal.build(op)
    random = np.random.default_rng(0)
    shape_tensors = [node.output[0] for node in probe.nodes if node.op_type in SHAPE_READERS]
    feeds = [
        {name: run[name] for name in shape_tensors}
        | {name: random.uniform(-0.5, 1.25, run[name].shape).astype(np.float32) for name in proposal.sources}
        for run in probe.runs
    ]
    try:
        results = probe.evaluate([*chain, *op.nodes], feeds, [*ends, *layouts])
    except InferenceError:  # its shapes do not fit together
        return False
    for layout, end in itertools.product(layouts, reversed(ends)):
        shapes = [run[end].shape for run in results]
        if len({shape[1:] for shape in shapes}) == 1 and all(is_same(run[end], run[layout]) for run in results):
            result = layout if shapes[0] == results[0][layout].shape else op.Reshape(layout, [-1, *shapes[0][1:]])
            probe.replace(end, needed(op.nodes, [result]))
            return True
    return False


def _chain(probe: Probe, sources: Sequence[str], anchor: str) -> tuple[list[onnx.NodeProto], list[str]]:
    """The nodes that need nothing but the sources, constants and shapes; and their outputs from the anchor on."""
    fixed, varying = {"", *probe.constants}, set(sources)
    nodes: list[onnx.NodeProto] = []
    ends: list[str] = []
    for node in probe.nodes:
        if node.op_type in SHAPE_READERS:
            fixed.update(node.output)
        elif not varying.isdisjoint(node.output):
            continue
        elif fixed.issuperset(node.input):
            fixed.update(node.output)
            nodes.append(node)
        elif is_chained(node) and all(name in fixed or name in varying for name in node.input):
            varying.update(node.output)
            nodes.append(node)
            if anchor in node.output or not set(ends).isdisjoint(node.input):
                ends.extend(node.output)
    return nodes, ends
