"""Each Conv rewrite changes what it should, leaves the rest, and keeps the outputs."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.compiler.passes.convolutions import (
    convolve_before_upsampling,
    fold_normalisation,
    merge_siblings,
    remove_slicing_stem,
    remove_splits,
)
from tests.support.nets import assert_exact, detector, op_types, weights, with_branches

SILU = "c = Conv(x, mix)\n gate = Sigmoid(c)\n whole = Mul(c, gate)\n"
PARTS = {
    "Split": "a, b = Split<axis=1>(whole, widths)",
    "Slices": "a = Slice(whole, zero, three, one)\n b = Slice(whole, three, end, one)",
}
BOUNDS = {"widths": [3, 5], "zero": [0], "one": [1], "three": [3], "end": [2**62], "mix": weights(8, 8, 1, 1)}


@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_a_split_becomes_two_convs(parts):
    source = detector(f"{SILU} {parts}\n y = Concat<axis=1>(b, a)", **BOUNDS)
    rewritten = remove_splits(source)
    assert_exact(source, rewritten)
    assert not {"Split", "Slice"} & set(op_types(rewritten))


@pytest.mark.parametrize(
    "rest",
    [
        "a, b = Split<axis=2>(whole, widths)\n y = Concat<axis=2>(b, a)",
        f"{PARTS['Split']}\n joined = Concat<axis=1>(b, a)\n y = Add(joined, gate)",
    ],
    ids=["of rows", "with the activation read elsewhere"],
)
def test_other_splits_stay(rest):
    source = detector(SILU + rest, **BOUNDS)
    assert remove_splits(source) is source


@given(st.permutations(range(4)), st.sampled_from([1, 3]))
def test_a_slicing_stem_becomes_one_conv(order, kernel):
    stem = "".join(f"q{index} = Slice(image, start{index}, ends, axes, steps)\n" for index in range(4))
    stem += f"""quarters = Concat<axis=1>({", ".join(f"q{index}" for index in order)})
        x = Conv<strides=[4, 4], pads={[kernel // 2] * 4}>(quarters, stem_weights)"""
    starts = {f"start{index}": list(start) for index, start in enumerate(product((0, 1), repeat=2))}
    bounds = {"ends": [999, 999], "axes": [2, 3], "steps": [2, 2], **starts}
    source = detector(stem=stem, stem_weights=weights(8, 12, kernel, kernel), **bounds)
    rewritten = remove_slicing_stem(source)
    assert_exact(source, rewritten)
    assert op_types(rewritten)[0] == "Conv"


def test_normalisation_in_the_graph_and_in_the_recipe_ends_in_the_first_conv():
    stem = "centred = Sub(image, mean)\n unit = Div(centred, std)\n x = Conv<strides=[8,8], pads=[1,1,1,1]>(unit, stem)"
    source = detector(
        stem=stem, mean=np.reshape([0.5, 0.4, 0.3], (3, 1, 1)), std=np.reshape([0.2, 0.3, 0.4], (3, 1, 1))
    )
    rewritten = fold_normalisation(source)
    assert_exact(source, rewritten)
    assert op_types(rewritten)[0] == "Conv"
    assert rewritten.spec.recipes[0].std == (1, 1, 1)
    assert rewritten.spec.recipes[0].mean == pytest.approx((127.5, 102, 76.5))


def test_arithmetic_whose_result_is_an_output_stays_in_the_graph():
    source = detector(stem="dim = Mul(image, half)\n x = Conv<strides=[8, 8]>(dim, stem)", half=0.5)
    source.model.graph.outputs.append(source.model.graph[0].outputs[0])
    assert fold_normalisation(source) is source


def test_normalisation_is_not_folded_into_weights_that_half_could_not_hold():
    source = detector(stem="x = Conv<strides=[8, 8]>(image, faint)", faint=weights(8, 3, 8, 8) / 1000)
    assert fold_normalisation(source) is source


@pytest.mark.parametrize("joined", ["large, x", "x, large"])
def test_a_conv_moves_before_the_upsampling(joined):
    body = f"""
        small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        large = Resize(small, , scales)
        joined = Concat<axis=1>({joined})
        y = Conv(joined, mix, bias)"""
    source = detector(body, scales=[1.0, 1, 2, 2], mix=weights(8, 16, 1, 1), bias=weights(8))
    rewritten = convolve_before_upsampling(source)
    assert_exact(source, rewritten)
    assert "Concat" not in op_types(rewritten)


def test_sibling_branches_run_as_one():
    source = with_branches()
    rewritten = merge_siblings(source)
    assert_exact(source, rewritten)
    assert op_types(rewritten).count("Conv") == op_types(source).count("Conv") - 2
    unlike = with_branches("Tanh")
    assert merge_siblings(unlike) is unlike
