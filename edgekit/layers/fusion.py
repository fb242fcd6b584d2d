"""Replacing chains of nodes with layers, once each replacement has matched its chain on random inputs."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes import common

from edgekit import graphs
from edgekit.backends.executor import Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.errors import InferenceError
from edgekit.layers import FAMILIES, LAYERS
from edgekit.layers.functions import Builder, add_functions
from edgekit.layers.patterns import Proposal, TensorProbe, is_chain_node, is_same, shape_values

_PATTERNS = [pattern for family in FAMILIES for pattern in family.patterns]


def fuse(model: ir.Model) -> tuple[ir.Model, list[str]]:
    """Return the model with layers in place of their chains, and a label for each replacement.

    The model must be FP32, with inputs of a fixed size apart from the batch. If nothing is found, it is not copied.
    """
    if not _matching_nodes(model):
        return model, []
    fused = graphs.finish(graphs.edit(model))
    probe = TensorProbe(fused, _matching_nodes(fused))
    found = []
    for pattern in _PATTERNS:
        for node in list(fused.graph):
            # An earlier replacement may have removed the node.
            proposals = pattern.propose(probe, node) if node.graph is not None and pattern.matches(node) else ()
            if any(_try_proposal(fused, probe, node, proposal, pattern.label) for proposal in proposals):
                found.append(pattern.label)
    if not found:
        return model, []
    add_functions(fused, LAYERS.values())
    return graphs.finish(graphs.edit(fused)), found


def _matching_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if any(pattern.matches(node) for pattern in _PATTERNS)]


def _try_proposal(model: ir.Model, probe: TensorProbe, node: ir.Node, proposal: Proposal, label: str) -> bool:
    """Replace the last tensor, from the node's output on, that the proposal reproduces. Return whether there is one."""
    ends = _chain_ends(model.graph, proposal.sources, node)
    if not ends:
        return False
    op = Builder(prefix=f"{node.outputs[0].name}.{label.split()[0]}.")
    layouts = proposal.build(op)
    model.graph.extend(op.nodes)
    try:
        results = _run_on_noise(model, probe, proposal.sources, [*ends, *layouts])
    except InferenceError:  # the proposal's shapes do not fit together
        layouts = []
    for layout, end in itertools.product(layouts, reversed(ends)):
        old, new = ([run[str(value.name)] for run in results] for value in (end, layout))
        if len({array.shape[1:] for array in old}) == 1 and all(map(is_same, old, new)):
            result = layout if old[0].shape == new[0].shape else op.Reshape(layout, [-1, *old[0].shape[1:]])
            model.graph.insert_before(graphs.producer(end), op.nodes)
            graphs.replace_value(end, result)
            common.RemoveUnusedNodesPass()(model)
            return True
    model.graph.remove(op.nodes, safe=True)
    return False


def _chain_ends(graph: ir.Graph, sources: Sequence[Value], start: ir.Node) -> list[Value]:
    """List the values, from a node's output on, that a chain computes from only the sources, constants and shapes."""
    fixed, varying = {*graph.initializers.values(), *shape_values(graph)}, set(sources)
    ends: list[Value] = []
    for node in graph:
        if node.outputs[0] in fixed or not varying.isdisjoint(node.outputs):
            continue
        inputs = set(graphs.inputs_of(node))
        if inputs <= fixed:
            fixed.update(node.outputs)
        elif is_chain_node(node) and inputs - fixed <= varying:
            varying.update(node.outputs)
            if node is start or not inputs.isdisjoint(ends):
                ends.extend(node.outputs)
    return ends


def _run_on_noise(
    model: ir.Model, probe: TensorProbe, sources: Sequence[Value], outputs: Sequence[Value]
) -> list[Tensors]:
    """Compute the outputs from random sources, once for each of the probe's batch sizes."""
    shapes, random = shape_values(model.graph), np.random.default_rng(0)
    part = graphs.extract(model, outputs, dict.fromkeys([*sources, *shapes]))
    for value in part.graph.inputs:
        value.type = ir.TensorType(ir.DataType.from_numpy(probe[value].dtype))
    add_functions(part, LAYERS.values())
    session = Session(graphs.serialize(part), optimize=False)
    names = [str(source.name) for source in sources]
    return [
        session.run(run | {name: random.uniform(-0.5, 1.25, run[name].shape).astype(np.float32) for name in names})
        for run in probe.runs
    ]
