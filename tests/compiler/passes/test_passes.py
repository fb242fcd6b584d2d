"""Each exact rewrite changes what it should, leaves the rest, and keeps the outputs."""

from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import graphs
from edgekit.compiler.network import Results
from edgekit.compiler.passes import class_pruning
from edgekit.compiler.passes.convolutions import (
    convolve_before_upsampling,
    fold_normalisation,
    merge_siblings,
    remove_slicing_stem,
    remove_splits,
)
from edgekit.compiler.passes.lazy_boxes import check_lazy, compute_boxes_lazily
from edgekit.errors import InputError, VerificationError
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.decode import THRESHOLD_INPUT
from edgekit.tasks.detection.detections import Detections
from tests.support.matching import check_same_detections
from tests.support.nets import FRAMES, assert_exact, detector, op_types, weights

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


def with_branches(score_activation="Relu", channels=16, **options):
    """A box and a class branch of two 3x3 layers each."""
    head, constants = "", {}
    for seed, (branch, activation) in enumerate((("box", "Relu"), ("score", score_activation))):
        for depth, source in enumerate(("y", f"{branch}0")):
            head += f"{branch}_conv{depth} = Conv<pads=[1,1,1,1]>({source}, {branch}_w{depth}, {branch}_b{depth})\n"
            head += f"{branch}{depth} = {activation}({branch}_conv{depth})\n"
            constants[f"{branch}_w{depth}"] = weights(channels, channels, 3, 3, seed=2 * seed + depth)
            constants[f"{branch}_b{depth}"] = weights(channels, seed=2 * seed + depth) / 10
    head += "boxes = Conv(box1, box_weights, box_bias)\n scores = Conv(score1, score_weights)"
    return detector(head=head, channels=channels, **constants, **options)


def test_sibling_branches_run_as_one():
    source = with_branches()
    rewritten = merge_siblings(source)
    assert_exact(source, rewritten)
    assert op_types(rewritten).count("Conv") == op_types(source).count("Conv") - 2
    unlike = with_branches("Tanh")
    assert merge_siblings(unlike) is unlike


@pytest.fixture(scope="module", params=[17, 18])
def dense_and_lazy(request):
    dense = with_branches(size=(200, 120), opset=request.param)
    return dense, compute_boxes_lazily(dense)


def test_lazy_boxes_are_dense_until_a_threshold_is_given(dense_and_lazy):
    assert_exact(*dense_and_lazy)
    check_lazy(*(Results.of(network, FRAMES) for network in dense_and_lazy), FRAMES)


@given(st.integers(0, 40), st.sampled_from(FRAMES))
def test_every_cell_above_the_threshold_keeps_its_box(dense_and_lazy, count, images):
    dense, lazy = dense_and_lazy
    expected = dense.run(images)
    best = expected["scores"].max(axis=0)
    threshold = np.sort(best, axis=None)[-1 - count] + np.float32(1e-5)
    found = lazy.session.run(feed_of(images, lazy.spec.recipes) | {THRESHOLD_INPUT: np.array(threshold)})
    passing = found["scores"][0].max(axis=0) > threshold
    np.testing.assert_allclose(found["boxes"][0][:, passing], expected["boxes"][:, passing], atol=1e-5)
    assert count > 2 or not np.allclose(found["boxes"][0], expected["boxes"], atol=1e-3), "no work was saved"


@pytest.mark.parametrize("ending", ["scores = Conv(y, score_weights)", "s = Conv(y, score_weights)\n scores = Neg(s)"])
def test_pruned_classes_keep_their_scores(ending):
    source = detector(head=f"boxes = Conv(y, box_weights, box_bias)\n {ending}")
    ids = class_pruning.class_ids(source.spec, "c, 1")
    pruned = class_pruning.keep_classes(source, ids)
    onnx.checker.check_model(graphs.serialize(pruned.model), full_check=True)
    assert pruned.spec.names == ("b", "c")
    np.testing.assert_allclose(pruned.run(FRAMES[0])["scores"], source.run(FRAMES[0])["scores"][1:], atol=1e-6)
    with pytest.raises(VerificationError):
        class_pruning.check_kept(Results.of(source, FRAMES), Results.of(pruned, FRAMES), [0, 1])


def test_unknown_classes_and_softmax_heads_are_refused():
    spec = detector().spec
    for wanted in ("d", "3", [-1], " , "):
        with pytest.raises(InputError, match="no class"):
            class_pruning.class_ids(spec, wanted)
    with pytest.raises(InputError, match="classes= to the Detector"):
        class_pruning.class_ids(spec.with_head(replace(spec.head, activation="softmax")), "a")


def boxes(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))]


@pytest.mark.parametrize(
    "other",
    [[], [0, 0, 100, 102, 0.9, 0], [0, 0, 100, 100, 0.88, 0], [0, 0, 100, 100, 0.9, 1], [0, 0, 100, 100, 0.9, 0] * 2],
    ids=["lost", "moved", "rescored", "reclassed", "doubled"],
)
def test_same_detections_means_one_to_one(other):
    box = [0, 0, 100, 100, 0.9, 0]
    check_same_detections(boxes(box), boxes([0, 0, 100, 100.5, 0.905, 0], [200, 0, 300, 100, 0.255, 0]))
    with pytest.raises(VerificationError):
        check_same_detections(boxes(box), boxes(other))
