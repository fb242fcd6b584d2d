# ruff: noqa: E402
"""Each block against its paper's equations, written out the long way."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from edgekit.layers.blocks import (
    C3TR,
    CASK,
    CBAM,
    CDEM,
    ECACSP,
    MLFF,
    ECAConv,
    GhostConv,
    SelectiveKernel,
    SelfAttention,
)

shapes = st.tuples(st.integers(1, 3), st.sampled_from([8, 16, 40]), st.integers(1, 9), st.integers(1, 9))


def noise(shape):
    torch.manual_seed(sum(shape))
    return torch.randn(shape)


@given(shapes)
def test_eca_conv_equals_split_weigh_join_and_shuffle(shape):
    x, block = noise(shape), ECAConv(shape[1], 12).eval()
    made = block.conv(x)
    weighed, plain = made[:, 0::2], made[:, 1::2]
    weights = F.conv1d(weighed.mean((2, 3))[:, None], block.neighbours.weight.view(1, 1, 3), padding=1).sigmoid()
    assert_close(block(x), F.channel_shuffle(torch.cat([weighed * weights.view(-1, 6, 1, 1), plain], 1), 2))


@given(shapes)
def test_eca_csp_shuffles_its_two_branches(shape):
    x, block = noise(shape), ECACSP(shape[1], 12).eval()
    assert_close(block(x), F.channel_shuffle(torch.cat([block.deep(x), block.shallow(x)], 1), 2))


@given(shapes)
def test_self_attention_equals_pytorchs(shape):
    x, block = 3 * noise(shape), SelfAttention(shape[1], heads=4).eval()
    query, key, value = (p(x).view(len(x), 4, -1, x[0, 0].numel()).mT for p in (block.query, block.key, block.value))
    assert_close(block(x), block.out(F.scaled_dot_product_attention(query, key, value).mT.reshape(shape)))


@given(shapes)
def test_cbam_weighs_channels_and_then_cells(shape):
    x, block = noise(shape), CBAM(shape[1])
    first = x * (block.channel(F.adaptive_avg_pool2d(x, 1)) + block.channel(F.adaptive_max_pool2d(x, 1))).sigmoid()
    summary = torch.stack([first.mean(1), first.max(1).values], 1)
    assert_close(block(x), first * block.spatial.conv(summary).sigmoid())


@given(shapes)
def test_mlff_adds_both_maps_to_their_attended_selves(shape):
    (encoded, decoded), block = noise((2, *shape)), MLFF(shape[1]).eval()
    gates = [block.attention[i](F.adaptive_avg_pool2d(x, 1)).sigmoid() for i, x in enumerate((encoded, decoded))]
    assert_close(block(encoded, decoded), block.merge(encoded * gates[0] + encoded + decoded * gates[1] + decoded))


@given(shapes)
def test_cdem_gates_each_camera_by_their_difference(shape):
    (rgb, thermal), block = noise((2, *shape)), CDEM(shape[1], nn.Tanh(), nn.ReLU())
    difference = block.difference(rgb - thermal)
    gate = (F.adaptive_avg_pool2d(difference, 1) + F.adaptive_max_pool2d(difference, 1)).sigmoid()
    assert_close(block(rgb, thermal), (rgb + (rgb + gate * thermal).tanh(), thermal + (thermal + gate * rgb).relu()))


def reach(block, side=41):
    """How many columns of the input the middle cell depends on."""
    x = noise((1, 16, side, side)).requires_grad_()
    block.double().eval()(x.double())[..., side // 2, side // 2].sum().backward()
    return int(x.grad.abs().sum((0, 1, 2)).count_nonzero())


def test_each_block_sees_as_far_as_it_should():
    assert reach(GhostConv(16, 16)) == 5
    assert reach(SelectiveKernel(16)) == reach(CASK(16, 16)) == 23 + 6  # the gate is 7 cells wide
    assert reach(C3TR(16, 16)) == 41
