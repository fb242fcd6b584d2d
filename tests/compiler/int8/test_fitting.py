import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgekit.compiler.int8 import fitting
from edgekit.compiler.int8.fitted import QuantParams
from edgekit.compiler.int8.frames import Frames
from edgekit.compiler.int8.histogram import Histogram
from edgekit.compiler.int8.layers import find_layers
from edgekit.compiler.int8.placement import place
from edgekit.compiler.int8.qdq import network_with
from edgekit.compiler.int8.ranges import least_squares
from edgekit.compiler.int8.rounding import round_to_nearest
from edgekit.compiler.int8.topology import Topology
from edgekit.progress import silent
from tests.compiler.int8.graphs import SIDE, Wiring, error, fitted, network, samples
from tests.support.layer_table import built_input_types


@given(
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 3]),
    padding=st.sampled_from(["pads=[0,0,0,0]", "pads=[1,2,0,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']),
)
def test_weights_times_patches_is_the_convolution(kernel, stride, dilation, groups, padding):
    assume(dilation == 1 or "SAME" not in padding)  # ONNX Runtime cannot run those
    settings = f"group={groups}, strides=[{stride},{stride}], dilations=[{dilation},{dilation}], {padding}"
    source = network(f"y = Conv<{settings}>(x, w)", w=(6, 3 // groups, *kernel))
    (layer,), rng = find_layers(Topology(source)), np.random.default_rng(0)
    image = rng.normal(size=(1, 3, SIDE, SIDE)).astype(np.float32)
    expected = source.session.run({"x": image})["y"]
    patches = layer.patches(image, expected.shape, 10_000, rng)
    product = layer.matrix(layer.weights).reshape(groups, 6 // groups, -1) @ patches.reshape(
        groups, -1, patches.shape[1]
    )
    np.testing.assert_allclose(product.reshape(expected.shape), expected, atol=1e-4)


@given(st.floats(0.05, 2000), st.sampled_from(["normal", "laplace", "uniform", "lognormal"]))
def test_the_scale_has_nearly_the_least_squared_error(size, shape):
    topology = Topology(network("a = Conv(x, w) y = Conv(a, w)", w=np.ones((3, 3, 1, 1))))
    (group,), rng = place(topology, find_layers(topology)), np.random.default_rng(0)
    values, histogram = size * getattr(rng, shape)(size=(1, 3, 40, 40)).astype(np.float32), Histogram(3, 1)
    histogram.add(values, rng)

    def squared_error(scale):
        return np.mean(np.square(np.rint(values / scale).clip(-127, 127) * scale - values))

    best = min(map(squared_error, np.abs(values).max() / 127 * np.linspace(0.3, 1.1, 40)))
    assert squared_error(least_squares(group, {"x": histogram}).scale) < 1.2 * best


def test_fitted_weights_beat_the_nearest_ones_on_unseen_frames():
    source = network(
        "a = Conv<pads=[1,1,1,1]>(x, w0) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w1) y = Conv(c, w2)",
        w0=(96, 3, 3, 3),
        w1=np.random.default_rng(0).standard_t(2, (16, 96, 3, 3)),  # a few large ones make the steps coarse
        w2=(4, 16, 1, 1),
    )
    topology, ours = fitted(source)
    plain = [
        QuantParams(one.group, one.scale, {x.name: round_to_nearest(x) for x in one.group.layers}, {}) for one in ours
    ]
    assert error(source, network_with(topology, ours)) < 0.8 * error(source, network_with(topology, plain))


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
    topology, plain = fitted(source)
    forms = fitting.fit_groups(Frames(topology, samples(8), 0.25, silent), range(8), [one.group for one in plain])
    even = network_with(topology, [plain[0], forms[-1]][first:])
    assert error(source, even) < 0.3 * error(source, network_with(topology, plain[first:]))
    Wiring(even.proto).assert_placement_rules()
    assert any(node.op_type == "Mul" for node in even.proto.graph.node) == extra_nodes


def test_a_dead_layer_gets_valid_scales():
    source = network("a = Conv(x, dead) b = Conv(a, w) y = Conv(b, w)", dead=np.zeros((4, 3, 1, 1)), w=(4, 4, 1, 1))
    quantized = network_with(*fitted(source))
    Wiring(quantized.proto).assert_placement_rules()
    assert not quantized.run(samples(1)[0])["y"].any()


def both_forms(source, index):
    topology, plain = fitted(source)
    forms = fitting.fit_groups(Frames(topology, samples(8), 0.25, silent), range(8), [plain[index].group])
    return [network_with(topology, [form]) for form in forms]


def test_a_shift_gives_a_one_sided_activation_all_the_steps():
    source = network(
        "a = Conv(x, w0) b = Softplus(a) c = Conv(b, w1) y = Conv(c, w2)",
        w0=(8, 3, 3, 3),
        w1=np.random.default_rng(0).choice([-1.0, 1.0], (8, 8, 1, 1)),
        w2=(4, 8, 1, 1),
    )
    plain, shifted = both_forms(source, 1)
    Wiring(shifted.proto).assert_placement_rules()
    assert error(source, shifted) < 0.7 * error(source, plain)


def test_shifted_pixels_are_exact_up_to_the_padded_border(caplog):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (16, 3, 3, 3))
    source = network("a = Conv<pads=[1,2,0,1], strides=[2,2]>(x, w0) y = Conv(a, w1)", w0=signs, w1=(4, 16, 1, 1))
    plain, shifted = both_forms(source, 0)
    assert error(source, shifted) < 0.2 * error(source, plain)
    pytest.importorskip("tensorrt_rtx")
    assert built_input_types(shifted.proto.SerializeToString(), caplog)["a"] == {"Int8"}
