"""Choosing which groups are equalised, shifted or kept in FP16: the most accuracy for the least cost."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from edgekit import graphs
from edgekit.compare.comparison import LossEstimate
from edgekit.compiler.int8.qdq import QuantParams, ScaleGroup
from edgekit.compiler.int8.weighted_layers import FloatGraph, WeightedLayer, fused_result

# Costs are counted in bytes moved. An Orin does about this many FP16 multiply-adds, or twice as many in INT8, in the
# time that it moves a byte, and could move this many bytes in the time that a kernel takes to start.
_MULTIPLY_ADDS_PER_BYTE = 50
_LAUNCH_COST = 200_000

# The loss is only an estimate, so the search leaves a margin while that is cheap and keeps most work in INT8.
_TARGET_LOSS = 0.4  # as a share of the budget
_MAX_MARGIN_COST = 0.05  # the share by which the margin may increase the cost
_TARGET_SHARE = 0.86  # of the multiply-adds, in INT8
_BELOW_TARGET_PENALTY = 20  # the penalty on a step that takes the INT8 share below the target
_MIN_SHARE = 0.3  # below this, INT8 is not worth its conversions
_MAX_LOSS_AFTER_FAILURE = 0.8  # the next trial's predicted loss is at most this share of the failed one's
_BISECTIONS = 2  # the trials spent on looking for a cheaper assignment between one that failed and one that passed


class CostModel:
    """A rough cost of running some groups in INT8 and the rest in FP16. It ranks choices, and predicts no latency."""

    def __init__(self, graph: FloatGraph, groups: Sequence[ScaleGroup]) -> None:
        self._elements = {tensor: graph.elements(tensor) for tensor in graph.shapes}
        self._written = {layer: layer.result for layer in graph.layers}  # the tensor that each layer's kernel writes
        by_result = {layer.result: layer for layer in graph.layers}
        for add, skip in (pair for group in groups for pair in group.skips.items()):
            branch = next(tensor for tensor in graphs.inputs_of(add) if tensor is not skip)
            self._written[by_result[branch]] = fused_result(add.outputs[0])
        self._writer = {tensor: layer for layer, tensor in self._written.items()}
        costs = {layer: self._layer_costs(layer) for layer in graph.layers}
        self._fp16_cost = sum(fp16 for fp16, _ in costs.values())
        self._savings = {group: sum(costs[one][0] - costs[one][1] for one in group.layers) for group in groups}
        self._changes: dict[tuple[frozenset[QuantParams], QuantParams, QuantParams | None], int] = {}
        self._neighbours: dict[ScaleGroup, set[ScaleGroup]] = {group: set() for group in groups}
        entered = {tensor: group for group in groups for tensor in group.entries}
        for group in groups:
            for following in filter(None, (entered.get(self._written[layer]) for layer in group.layers)):
                self._neighbours[group].add(following)
                self._neighbours[following].add(group)

    def boundaries(self, chosen: Collection[QuantParams]) -> dict[ir.Value, str]:
        """Return the tensors at which the precision changes outside an INT8 layer's kernel, each with the cause."""
        in_int8 = {layer: None for params in chosen for layer in params.group.layers}
        entries = {tensor: params for params in chosen for tensor in params.group.entries}
        found = {}
        for tensor, params in entries.items():
            writer = self._writer.get(tensor)
            if writer is None or writer not in in_int8:
                producer = writer.node if writer else tensor.producer()
                found[tensor] = f"to INT8 after a float {producer.op_type}" if producer else "to INT8 from the input"
            elif tensor in params.group.read_in_float:
                found[tensor] = "read both in INT8 and in float"
            elif writer.has_unfused_activation:
                found[tensor] = "the activation of a depthwise Conv"
            elif params.shift or (tensor in params.gains and tensor not in params.group.folds):
                found[tensor] = "scaled or shifted after the activation"
            if params.padding:
                found[tensor] += ", padded first"
        for layer in in_int8:
            if (tensor := self._written[layer]) not in entries:
                found[tensor] = f"to float after an INT8 {layer.node.op_type}"
        return found

    def total(self, chosen: Collection[QuantParams]) -> float:
        """Return the network's cost with the chosen groups in INT8."""
        cost = self._fp16_cost + sum(_LAUNCH_COST + 3 * self._elements[tensor] for tensor in self.boundaries(chosen))
        for params in chosen:
            cost -= self._savings[params.group]
            cost += _LAUNCH_COST + 4 * self._elements[params.group.tensors[0]] if params.padding else 0
        return cost

    def change(self, chosen: Mapping[ScaleGroup, QuantParams], group: ScaleGroup, params: QuantParams | None) -> float:
        """Return how the total changes if a chosen group takes other parameters, or with None is kept in FP16."""
        # Only the neighbours matter. The schedule asks again after every step, when most of them are unchanged.
        near = frozenset(chosen[other] for other in self._neighbours[group] - {group} if other in chosen)
        if (key := (near, chosen[group], params)) not in self._changes:
            after = self.total([*near, params] if params else near)
            self._changes[key] = round(after - self.total([*near, chosen[group]]))
        return self._changes[key]

    def _layer_costs(self, layer: WeightedLayer) -> tuple[int, int]:
        """Return a layer's cost in FP16 and in INT8."""
        moved = self._elements[layer.input] + self._elements[layer.result] + layer.weights.size
        work = layer.multiply_adds / _MULTIPLY_ADDS_PER_BYTE + 2 * moved
        activation = _LAUNCH_COST + 4 * self._elements[layer.result] if layer.has_unfused_activation else 0
        return round(_LAUNCH_COST + work + activation), round(_LAUNCH_COST + work / 2)


@dataclass(frozen=True)
class PrecisionAssignment:
    """The groups that are in INT8, with their parameters. All others are kept in FP16."""

    int8: tuple[QuantParams, ...]
    predicted_loss: float  # the sum of their sensitivities
    share: float  # of all multiply-adds, in INT8
    cost: float


Trials = dict[PrecisionAssignment, LossEstimate]
"""The assignments that were checked on the held-out samples, with the outcome of each."""


def first_candidates(candidates: Iterable[QuantParams]) -> dict[ScaleGroup, QuantParams]:
    """Return each group's first candidate, which adds no node to the graph besides Q/DQ."""
    first: dict[ScaleGroup, QuantParams] = {}
    for params in candidates:
        first.setdefault(params.group, params)
    return first


def precision_schedule(
    graph: FloatGraph, sensitivities: Mapping[QuantParams, float], costs: CostModel
) -> list[PrecisionAssignment]:
    """List assignments from the cheapest, with every group in INT8, to the most accurate.

    Each step gives one group a better candidate or keeps it in FP16, whichever saves the most loss for its cost.
    Keeping the neighbour of an FP16 region in FP16 adds no boundary, so regions grow instead of multiplying.
    """
    total, chosen = sum(layer.multiply_adds for layer in graph.layers), first_candidates(sensitivities)
    shares = {group: sum(layer.multiply_adds for layer in group.layers) / total for group in chosen}
    candidates = {group: [params for params in sensitivities if params.group is group] for group in chosen}
    schedule: list[PrecisionAssignment] = []

    def benefit(step: tuple[ScaleGroup, QuantParams | None]) -> float:
        (group, params), now = step, schedule[-1]
        saved = sensitivities[chosen[group]] - (sensitivities[params] if params else 0)
        share_lost = 0 if params else shares[group]
        ratio = (saved + 1e-9) / max(costs.change(chosen, group, params) / now.cost + share_lost, 1e-4)
        return ratio / _BELOW_TARGET_PENALTY if now.share - share_lost < _TARGET_SHARE <= now.share else ratio

    while True:
        int8, share = tuple(chosen.values()), sum(shares[group] for group in chosen)
        schedule.append(PrecisionAssignment(int8, sum(sensitivities[one] for one in int8), share, costs.total(int8)))
        steps: list[tuple[ScaleGroup, QuantParams | None]] = []
        for group, current in chosen.items():
            steps += [(group, None)] if share - shares[group] >= _MIN_SHARE else []
            steps += [(group, one) for one in candidates[group] if sensitivities[one] < sensitivities[current]]
        if not steps:
            return schedule
        group, params = max(steps, key=benefit)
        del chosen[group]
        chosen |= {group: params} if params else {}


def search(
    schedule: Sequence[PrecisionAssignment], max_drop: float, check: Callable[[PrecisionAssignment], LossEstimate]
) -> Trials:
    """Check a few assignments, and return them in the schedule's order. The first that passed is the one to use."""
    last_on_target = max((step for step, one in enumerate(schedule) if one.share >= _TARGET_SHARE), default=0)
    step = _with_margin(schedule, last_on_target, max_drop)
    trials = {step: check(schedule[step])}
    if trials[step].passed and trials[step].loss < min(_TARGET_LOSS * max_drop, schedule[step].predicted_loss):
        # The sum of the sensitivities overstated the joint loss, so a cheaper assignment may do.
        overstated = schedule[step].predicted_loss / max(trials[step].loss, 1e-9)
        if (earlier := _with_margin(schedule, last_on_target, overstated * _TARGET_LOSS * max_drop)) < step:
            trials[earlier] = check(schedule[earlier])
    failed = step
    while not trials[step].passed and step < len(schedule) - 1:
        factor = min(_MAX_LOSS_AFTER_FAILURE, 0.9 * max_drop / max(trials[step].loss, 1e-9))
        wanted = _first_within(schedule, factor * schedule[step].predicted_loss)
        limit = last_on_target if step < last_on_target else len(schedule) - 1
        failed, step = step, min(limit, max(step + 1, wanted))
        trials[step] = check(schedule[step])
    for _ in range(_BISECTIONS):
        if trials[step].passed and step > last_on_target and step - failed > 1:
            middle = (failed + step) // 2
            trials[middle] = check(schedule[middle])
            failed, step = (failed, middle) if trials[middle].passed else (middle, step)
    return {schedule[step]: trials[step] for step in sorted(trials)}


def _with_margin(schedule: Sequence[PrecisionAssignment], last: int, loss: float) -> int:
    """Find the first step predicted to be within `loss`, and go on up to `last` while a margin is cheap or free."""
    step = min(last, _first_within(schedule, loss))
    affordable = schedule[step].cost * (1 + _MAX_MARGIN_COST)
    while step < last:
        wants_margin = schedule[step].predicted_loss > _TARGET_LOSS * loss
        if schedule[step + 1].cost > (affordable if wants_margin else schedule[step].cost):
            break
        step += 1
    return step


def _first_within(schedule: Sequence[PrecisionAssignment], loss: float) -> int:
    return next((step for step, one in enumerate(schedule) if one.predicted_loss <= loss), len(schedule) - 1)
