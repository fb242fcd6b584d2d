import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.compiler.int8.gate import check_drop
from edgekit.compiler.int8.price import CostModel
from edgekit.compiler.int8.search import Trial, precision_schedule, search
from tests.compiler.int8.graphs import fitted, network

LENGTH = 24


@pytest.fixture(scope="module")
def chain():
    """A row of equal layers, and the function that makes its ladder from each one's sensitivity."""
    body = " ".join(f"t{index + 1} = Conv(t{index}, w)" for index in range(LENGTH))
    source = network(
        f"t0 = Conv(x, stem) {body} y = Conv(t{LENGTH}, w)", stem=(64, 3, 1, 1), w=np.eye(64)[..., None, None]
    )
    topology, forms = fitted(source)
    layers = [layer for form in forms for layer in form.group.layers]
    prices = CostModel(topology, layers, [form.group for form in forms])
    return forms, prices, lambda drops: precision_schedule(dict(zip(forms, drops, strict=True)), prices, layers)


def test_float_layers_form_one_region_when_sensitivities_are_close(chain):
    forms, _, ladder_of = chain
    drops = np.random.default_rng(0).uniform(0.010, 0.012, len(forms))
    drops[10] = 5
    raised = [index for index, form in enumerate(forms) if form not in ladder_of(drops)[3].int8]
    assert 10 in raised
    inner = [index for index in raised if 1 < index < LENGTH - 1]
    assert inner == list(range(inner[0], inner[-1] + 1))


def test_a_float_island_costs_more_than_widening_one(chain):
    forms, prices, _ = chain

    def price(*raised):
        return prices.total([form for index, form in enumerate(forms) if index not in raised])

    assert price(5, 15) > price(5, 6) > price(5) > price()
    chosen = {form.group: form for index, form in enumerate(forms) if index != 5}
    assert prices.change(chosen, forms[6].group, None) == price(5, 6) - price(5)


@given(st.integers(0, 1000), st.floats(0.1, 10), st.floats(0.01, 2))
def test_a_budget_that_can_be_met_is_met_however_wrong_the_sensitivities(chain, seed, factor, max_drop):
    forms, _, ladder_of = chain
    mixes = ladder_of(np.random.default_rng(seed).lognormal(-4, 1.5, len(forms)))

    def judge(mix):
        return Trial(mix, factor * mix.predicted_drop, [check_drop(factor * mix.predicted_drop, max_drop)], [])

    trials = search(mixes, max_drop, judge)
    assert any(trial.passed for trial in trials) == judge(mixes[-1]).passed
    assert len(trials) <= 6
