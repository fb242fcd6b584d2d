import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from edgekit.compiler.int8.weighted_layers import FloatGraph
from tests.compiler.int8.graphs import (
    SIDE,
    network,
)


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
    (layer,), rng = FloatGraph(source).layers, np.random.default_rng(0)
    image = rng.normal(size=(1, 3, SIDE, SIDE)).astype(np.float32)
    expected = source.session.run({"x": image})["y"]
    patches = layer.patches(image, expected.shape, layer.sample_positions(image.shape, expected.shape, 10_000, rng))
    product = layer.matrix().reshape(groups, 6 // groups, -1) @ patches.reshape(groups, -1, patches.shape[1])
    np.testing.assert_allclose(product.reshape(expected.shape), expected, atol=1e-4)
