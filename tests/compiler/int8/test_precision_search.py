import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.compare.comparison import Check, LossEstimate
from edgekit.compiler.int8.precision_search import CostModel, precision_schedule, search
from tests.compiler.int8.graphs import (
    calibrated,
    network,
)

LENGTH = 24


@pytest.fixture(scope="module")
def chain():
    """Return a row of equal layers, and the function that makes its schedule from each one's sensitivity."""
    body = " ".join(f"t{index + 1} = Conv(t{index}, w)" for index in range(LENGTH))
    source = network(
        f"t0 = Conv(x, stem) {body} y = Conv(t{LENGTH}, w)", stem=(64, 3, 1, 1), w=np.eye(64)[..., None, None]
    )
    graph, candidates = calibrated(source)
    costs = CostModel(graph, [params.group for params in candidates])
    return candidates, costs, lambda drops: precision_schedule(graph, dict(zip(candidates, drops, strict=True)), costs)


def test_float_layers_form_one_region_when_sensitivities_are_close(chain):
    candidates, _, schedule_of = chain
    drops = np.random.default_rng(0).uniform(0.010, 0.012, len(candidates))
    drops[10] = 5
    in_fp16 = [index for index, params in enumerate(candidates) if params not in schedule_of(drops)[3].int8]
    assert 10 in in_fp16
    inner = [index for index in in_fp16 if 1 < index < LENGTH - 1]
    assert inner == list(range(inner[0], inner[-1] + 1))


def test_a_float_island_costs_more_than_widening_one(chain):
    candidates, costs, _ = chain

    def cost(*in_fp16):
        return costs.total([params for index, params in enumerate(candidates) if index not in in_fp16])

    assert cost(5, 15) > cost(5, 6) > cost(5) > cost()
    chosen = {params.group: params for index, params in enumerate(candidates) if index != 5}
    assert costs.change(chosen, candidates[6].group, None) == cost(5, 6) - cost(5)


@given(st.integers(0, 1000), st.floats(0.1, 10), st.floats(0.01, 2))
def test_a_budget_that_can_be_met_is_met_however_wrong_the_sensitivities(chain, seed, factor, max_drop):
    candidates, _, schedule_of = chain
    schedule = schedule_of(np.random.default_rng(seed).lognormal(-4, 1.5, len(candidates)))

    def check(assignment):
        loss = factor * assignment.predicted_loss
        return LossEstimate([Check("loss", loss <= max_drop, "")], loss, 1)

    trials = search(schedule, max_drop, check)
    assert any(trial.passed for trial in trials.values()) == check(schedule[-1]).passed
    assert len(trials) <= 6
