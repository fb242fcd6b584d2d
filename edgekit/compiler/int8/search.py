"""Choosing the groups that are equalised or stay in FP16: the most accuracy for the least price."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from edgekit.compiler.int8.agreement import Agreement
from edgekit.compiler.int8.fitted import QuantParams
from edgekit.compiler.int8.gate import Check
from edgekit.compiler.int8.layers import WeightedLayer
from edgekit.compiler.int8.placement import Group
from edgekit.compiler.int8.price import CostModel

# The estimate is uncertain, so the search leaves a margin while that is cheap and keeps most work in INT8.
_AIM = 0.4
_MARGIN_PRICE = 0.05
_AMPLE_SHARE = 0.86
_THRIFT = 20  # how much better a step must be to leave that share while other steps would keep it
_LEAST_SHARE = 0.3  # below this, INT8 is not worth its conversions
_LEAST_GAIN = 0.8  # after a failure, the next trial has at most this much of its predicted loss
_SECOND_THOUGHTS = 2  # trials spent on going back up the ladder after a step that may have been too long


@dataclass(frozen=True)
class PrecisionAssignment:
    int8: tuple[QuantParams, ...]
    predicted_drop: float  # the sum of its groups' own
    share: float  # of all multiply-adds, in INT8
    price: float


@dataclass(frozen=True)
class Trial:
    mix: PrecisionAssignment
    drop: float
    checks: list[Check]
    agreements: list[Agreement]  # for each held-out frame

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def precision_schedule(
    drops: Mapping[QuantParams, float], prices: CostModel, layers: Sequence[WeightedLayer]
) -> list[PrecisionAssignment]:
    """From every group in its first form downwards: each step gives one group a better form, or raises it to FP16.

    Raising the neighbour of a float region adds no boundary, so it is cheap, and regions grow instead of multiplying.
    """
    total = sum(layer.multiply_adds for layer in layers)

    shares = {form.group: sum(layer.multiply_adds for layer in form.group.layers) / total for form in drops}
    forms = {group: [form for form in drops if form.group is group] for group in shares}
    chosen = {form.group: form for form in first_forms(list(drops))}
    mixes: list[PrecisionAssignment] = []

    def worth(step: tuple[Group, QuantParams | None]) -> float:
        (group, form), now = step, mixes[-1]
        saved, share_lost = drops[chosen[group]] - (drops[form] if form else 0), 0 if form else shares[group]
        gain = (saved + 1e-9) / max(prices.change(chosen, group, form) / now.price + share_lost, 1e-4)
        return gain / _THRIFT if now.share - share_lost < _AMPLE_SHARE <= now.share else gain

    while True:
        int8, share = tuple(chosen.values()), sum(map(shares.__getitem__, chosen))
        mixes.append(PrecisionAssignment(int8, sum(map(drops.__getitem__, int8)), share, prices.total(int8)))
        steps: list[tuple[Group, QuantParams | None]] = []
        for group, current in chosen.items():
            steps += [(group, None)] if share - shares[group] >= _LEAST_SHARE else []
            steps += [(group, form) for form in forms[group] if drops[form] < drops[current]]
        if not steps:
            return mixes
        group, form = max(steps, key=worth)
        del chosen[group]
        chosen |= {group: form} if form else {}


def first_forms(forms: Sequence[QuantParams]) -> list[QuantParams]:
    return list({form.group: form for form in reversed(forms)}.values())[::-1]


def search(
    mixes: Sequence[PrecisionAssignment], max_drop: float, judge: Callable[[PrecisionAssignment], Trial]
) -> list[Trial]:
    """Every trial made, in the ladder's order. The first that passed is the one to use."""
    ample = max((step for step, mix in enumerate(mixes) if mix.share >= _AMPLE_SHARE), default=0)
    step = _with_margin(mixes, ample, max_drop)
    trials = {step: judge(mixes[step])}
    if trials[step].passed and trials[step].drop < min(_AIM * max_drop, mixes[step].predicted_drop):
        # The groups' own losses overstated their joint one, so less may do.
        overstated = mixes[step].predicted_drop / max(trials[step].drop, 1e-9)
        if (earlier := _with_margin(mixes, ample, overstated * _AIM * max_drop)) < step:
            trials[earlier] = judge(mixes[earlier])
    failed = step
    while not trials[step].passed and step < len(mixes) - 1:
        needed = min(_LEAST_GAIN, 0.9 * max_drop / max(trials[step].drop, 1e-9)) * mixes[step].predicted_drop
        limit = ample if step < ample else len(mixes) - 1
        failed, step = step, min(limit, max(step + 1, _first_within(mixes, needed)))
        trials[step] = judge(mixes[step])
    for _ in range(_SECOND_THOUGHTS):
        if trials[step].passed and step > ample and step - failed > 1:
            middle = (failed + step) // 2
            trials[middle] = judge(mixes[middle])
            failed, step = (failed, middle) if trials[middle].passed else (middle, step)
    return [trials[step] for step in sorted(trials)]


def _with_margin(mixes: Sequence[PrecisionAssignment], ample: int, drop: float) -> int:
    """The step that is predicted to lose no more than this, and then those that add a cheap margin or cost nothing."""
    step = min(ample, _first_within(mixes, drop))
    affordable = mixes[step].price * (1 + _MARGIN_PRICE)
    while step < ample:
        wanted = mixes[step].predicted_drop > _AIM * drop
        if mixes[step + 1].price > (affordable if wanted else mixes[step].price):
            break
        step += 1
    return step


def _first_within(mixes: Sequence[PrecisionAssignment], drop: float) -> int:
    return next((step for step, mix in enumerate(mixes) if mix.predicted_drop <= drop), len(mixes) - 1)
