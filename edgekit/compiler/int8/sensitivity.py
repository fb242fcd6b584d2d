"""What each group costs in accuracy when it alone is in INT8."""

from collections.abc import Sequence

import numpy as np

from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.int8.agreement import Agreement
from edgekit.compiler.int8.fitted import QuantParams
from edgekit.compiler.int8.frames import Frames
from edgekit.compiler.int8.qdq import with_qdq
from edgekit.compiler.int8.topology import Arrays, Topology, reads, run_detached
from edgekit.progress import tracked

_STAGE = "Measuring sensitivity"
_MAX_FRAMES = 12
_MAX_KEPT_ELEMENTS = 100e6
_NEGLIGIBLE = 0.004  # points; a group that loses less needs no second form


def sensitivities(frames: Frames, candidates: Sequence[int], groups: Sequence[QuantParams]) -> dict[QuantParams, float]:
    """In estimated points, of mAP for a detector, on the first few candidates.

    The frames go through the float graph side by side, from one group to the next, so a trial runs only what follows.
    """
    topology = frames.topology
    largest = max(map(topology.elements, topology.shapes))
    count = max(2, min(_MAX_FRAMES, len(candidates) // 3, int(_MAX_KEPT_ELEMENTS / (3 * largest))))
    states = list(frames.feeds(candidates[:count], _STAGE))
    session = topology.session(topology.nodes, topology.outputs)
    outputs = [run_detached(session, state) for state in states]
    del session
    references = [frames.views_of(one) for one in outputs]

    def agreement_of(trial: Session) -> Agreement:
        agreements = [
            frames.judge.compare(*views)
            for state, unchanged, reference in zip(states, outputs, references, strict=True)
            for views in zip(reference, frames.views_of(unchanged | trial.run(state)), strict=True)
        ]
        return frames.judge.pooled(agreements[:count])

    starts = {fitted: min(topology.position[node.name] for node in fitted.group.readers) for fitted in groups}
    reached = 0
    found: dict[QuantParams, Agreement] = {}
    for fitted in tracked(sorted(groups, key=starts.__getitem__), _STAGE, frames.progress):
        if any(other.group is fitted.group and one.drop < _NEGLIGIBLE for other, one in found.items()):
            continue
        _advance(topology, states, reached, starts[fitted])
        reached = starts[fitted]
        changed = {name for node in fitted.group.readers for name in node.output}
        for node in topology.nodes[reached:]:
            if changed.intersection(reads(node)):
                changed.update(node.output)
        nodes, constants = with_qdq(topology, topology.nodes[reached:], [fitted])
        trial = topology.session(nodes, [name for name in topology.outputs if name in changed], states[0], constants)
        found[fitted] = agreement_of(trial)
        del trial  # before the next one loads
    if topology.network.spec.task != "detect":
        return {fitted: found[fitted].drop for fitted in groups if fitted in found}
    return _steadied({fitted: found[fitted] for fitted in groups if fitted in found})


def _steadied(agreements: dict[QuantParams, Agreement]) -> dict[QuantParams, float]:
    """On few frames one unsteady object decides a sum of squares, so each is averaged with a sum of magnitudes."""
    sizes = {fitted: sum(np.sqrt(pairs.cost).sum() for pairs in one) ** 2 for fitted, one in agreements.items()}
    points_per_size = np.median([agreements[fitted].drop / size for fitted, size in sizes.items() if size] or 0)
    return {fitted: float(np.sqrt(agreements[fitted].drop * size * points_per_size)) for fitted, size in sizes.items()}


def _advance(topology: Topology, states: list[Arrays], start: int, stop: int) -> None:
    """Run these nodes, and leave in each state just the tensors that later ones read."""
    wanted = dict.fromkeys(name for node in topology.nodes[stop:] for name in reads(node))
    made = [name for node in topology.nodes[start:stop] for name in node.output if name in wanted]
    if made:
        session = topology.session(topology.nodes[start:stop], made, states[0])
        for index, state in enumerate(states):
            states[index] = {name: array for name, array in state.items() if name in wanted}
            states[index] |= run_detached(session, state)
