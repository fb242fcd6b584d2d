import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import graphs
from edgekit.compiler.int8.ptq import calibrate
from edgekit.compiler.int8.qdq import find_groups, with_qdq
from edgekit.compiler.int8.scales import Histogram, least_squares
from edgekit.compiler.int8.weighted_layers import FloatGraph
from tests.compiler.int8.graphs import (
    SIDE,
    assert_placement_rules,
    calibrated,
    calibrator_for,
    error,
    network,
    samples,
)
from tests.support.layer_table import built_input_types


@given(st.floats(0.05, 2000), st.sampled_from(["normal", "laplace", "uniform", "lognormal"]))
def test_the_scale_has_nearly_the_least_squared_error(size, shape):
    graph = FloatGraph(network("a = Conv(x, w) y = Conv(a, w)", w=np.ones((3, 3, 1, 1))))
    (group,), rng = find_groups(graph), np.random.default_rng(0)
    values, histogram = size * getattr(rng, shape)(size=(1, 3, 40, 40)).astype(np.float32), Histogram(3, 1)
    histogram.add(values, rng)

    def squared_error(scale):
        return np.mean(np.square(np.rint(values / scale).clip(-127, 127) * scale - values))

    best = min(map(squared_error, np.abs(values).max() / 127 * np.linspace(0.3, 1.1, 40)))
    assert squared_error(least_squares(group, {group.tensors[0]: histogram}).scale) < 1.2 * best


UNEVEN = """
    a = Conv(x, loud)
    b = {activation}(a)
    c = Conv(x, quiet)
    d = {activation}(c)
    joined = Concat<axis=1>(b, d)
    halves = Reshape(joined, in_two)
    mixed = Transpose<perm=[0,2,1,3,4]>(halves)
    shuffled = Reshape(mixed, in_one)
    pooled = MaxPool<kernel_shape=[2,2]>(shuffled)
    e = Conv(pooled, undo)
    y = Conv(e, w)
"""


@pytest.mark.parametrize(("activation", "extra_nodes"), [("Relu", False), ("Elu", True)])
@pytest.mark.parametrize("first", [0, 1], ids=["after INT8 layers", "after float layers"])
def test_equalising_saves_quiet_channels_and_is_folded_where_exact(activation, extra_nodes, first):
    rng = np.random.default_rng(0)
    source = network(
        UNEVEN.format(activation=activation),
        loud=rng.random((4, 3, 1, 1)) * 100,
        quiet=rng.random((4, 3, 1, 1)),
        undo=rng.normal(size=(8, 8, 1, 1)) * np.tile([0.01, 1], 4)[:, None, None],
        w=(4, 8, 1, 1),
        in_two=[1, 2, 4, SIDE, SIDE],
        in_one=[1, 8, SIDE, SIDE],
    )
    graph, plain = calibrated(source)
    candidates = calibrate(calibrator_for(graph), [one.group for one in plain])
    equalised = with_qdq(graph, [plain[0], candidates[-1]][first:])
    assert error(source, equalised) < 0.3 * error(source, with_qdq(graph, plain[first:]))
    assert_placement_rules(equalised.model)
    assert any(node.op_type == "Mul" for node in equalised.model.graph) == extra_nodes


def test_a_dead_layer_gets_valid_scales():
    source = network("a = Conv(x, dead) b = Conv(a, w) y = Conv(b, w)", dead=np.zeros((4, 3, 1, 1)), w=(4, 4, 1, 1))
    quantized = with_qdq(*calibrated(source))
    assert_placement_rules(quantized.model)
    assert not quantized.run(samples(1)[0])["y"].any()


def both_candidates(source, index):
    graph, plain = calibrated(source)
    candidates = calibrate(calibrator_for(graph), [plain[index].group])
    return [with_qdq(graph, [params]) for params in candidates]


def test_a_shift_gives_a_one_sided_activation_all_the_steps():
    source = network(
        "a = Conv(x, w0) b = Softplus(a) c = Conv(b, w1) y = Conv(c, w2)",
        w0=(8, 3, 3, 3),
        w1=np.random.default_rng(0).choice([-1.0, 1.0], (8, 8, 1, 1)),
        w2=(4, 8, 1, 1),
    )
    plain, shifted = both_candidates(source, 1)
    assert_placement_rules(shifted.model)
    assert error(source, shifted) < 0.7 * error(source, plain)


def test_shifted_pixels_are_exact_up_to_the_padded_border(caplog):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (16, 3, 3, 3))
    source = network("a = Conv<pads=[1,2,0,1], strides=[2,2]>(x, w0) y = Conv(a, w1)", w0=signs, w1=(4, 16, 1, 1))
    plain, shifted = both_candidates(source, 0)
    assert error(source, shifted) < 0.2 * error(source, plain)
    pytest.importorskip("tensorrt_rtx")
    assert built_input_types(graphs.serialize(shifted.model), caplog)["a"] == {"Int8"}
