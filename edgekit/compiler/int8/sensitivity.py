"""Sensitivity analysis: the accuracy that each group loses when it alone is in INT8."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from edgekit import graphs
from edgekit.backends.executor import Tensors
from edgekit.compare.comparison import LossEstimate
from edgekit.compiler.int8.calibrator import HeldOutSplit, batches
from edgekit.compiler.int8.qdq import QuantParams, insert_qdq
from edgekit.compiler.int8.weighted_layers import FloatGraph
from edgekit.compiler.network import Network
from edgekit.progress import tracked

_STAGE = "Measuring sensitivity"
_MAX_SAMPLES = 12
_MAX_KEPT_ELEMENTS = 100e6
_NEGLIGIBLE_LOSS = 0.004  # in points; the later candidates of a group that loses less are not tried


def sensitivities(split: HeldOutSplit, candidates: Sequence[QuantParams]) -> dict[QuantParams, float]:
    """Estimate the points that each candidate loses, on the few calibration samples with the most objects.

    The samples advance through the float graph together, from one group to the next, so that only the nodes after a
    group are run to try it.
    """
    graph, samples, progress = split.calibrator.graph, split.calibrator.samples, split.calibrator.progress
    largest = max(map(graph.elements, graph.shapes))
    count = max(2, min(_MAX_SAMPLES, len(samples) // 3, int(_MAX_KEPT_ELEMENTS / (3 * largest))))
    states = _ForwardStates(graph, batches(graph.network, samples[:count], _STAGE, progress))
    float_outputs = [graph.network.run_feed(feed) for feed in states.feeds]
    graph.network.unload()
    reference = [one for outputs in float_outputs for one in split.digests(outputs)][:count]
    affected = _affected_outputs(graph)

    def estimate(params: QuantParams) -> LossEstimate:
        changed = set().union(*(affected[tensor] for node in params.group.readers for tensor in node.outputs))
        rest = states.extract([output for output in graph.outputs if output in changed])
        insert_qdq(rest.model.graph, [params])
        runs = ({**before, **rest.run_feed(feed)} for before, feed in zip(float_outputs, states.feeds, strict=True))
        digests = [one for outputs in runs for one in split.digests(outputs)][:count]
        return split.comparator.estimate_loss(reference, digests, split.budget)

    starts = {params: min(graph.position[node] for node in params.group.readers) for params in candidates}
    found: dict[QuantParams, LossEstimate] = {}
    for params in tracked(sorted(candidates, key=starts.__getitem__), _STAGE, progress):
        if not any(other.group is params.group and one.loss < _NEGLIGIBLE_LOSS for other, one in found.items()):
            states.advance(starts[params])
            found[params] = estimate(params)
    tried = [params for params in candidates if params in found]
    return dict(zip(tried, split.comparator.stable_losses([found[params] for params in tried]), strict=True))


class _ForwardStates:
    """Several runs of the float graph, all paused before the same node."""

    def __init__(self, graph: FloatGraph, feeds: Iterable[Tensors]) -> None:
        self.feeds = list(feeds)  # for each run, the tensors that the remaining nodes read
        self._graph, self._position = graph, 0
        self._last_read = {one.name: index for node, index in graph.position.items() for one in graphs.inputs_of(node)}

    def extract(self, outputs: Sequence[ir.Value]) -> Network:
        """Return the part of the network that computes `outputs` from the tensors in `feeds`."""
        part = self._graph.network.extract(outputs, self.feeds[0])
        for tensor, array in zip(list(part.model.graph.inputs), self.feeds[0].values(), strict=True):
            graphs.set_type(tensor, array.dtype, array.shape)
        return part

    def advance(self, position: int) -> None:
        """Run the nodes before this position, and drop the tensors that no later node reads."""

        def needed(name: str | None) -> bool:
            return self._last_read.get(name, -1) >= position

        nodes, self._position = self._graph.nodes[self._position : position], position
        if made := [tensor for node in nodes for tensor in node.outputs if needed(tensor.name)]:
            part = self.extract(made)
            for index, feed in enumerate(self.feeds):
                kept = {name: array for name, array in feed.items() if needed(name)}
                self.feeds[index] = {**kept, **part.run_feed(feed)}


def _affected_outputs(graph: FloatGraph) -> dict[ir.Value, set[ir.Value]]:
    """Return, for each tensor, the network's outputs that depend on it."""
    affected = defaultdict(set, {output: {output} for output in graph.outputs})
    for node in reversed(graph.nodes):
        for source in graphs.inputs_of(node):
            affected[source].update(*(affected[tensor] for tensor in node.outputs))
    return affected
