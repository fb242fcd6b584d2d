"""A graph with baked-in shapes, at another input size and with a free batch axis."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.compiler.passes.frame import fit_frame, fitted_size, resize
from edgekit.compiler.passes.shapes import check_independent, free_batch
from edgekit.errors import ModelError, VerificationError
from tests.support.nets import FRAMES, assert_exact, detector, weights

ATTENTION = """
    heads = Reshape(x, {flat})
    keys = Transpose<perm={perm}>(heads)
    logits = MatMul(keys, heads)
    attention = Softmax(logits)
    mixed = MatMul(heads, attention)
    back = Reshape(mixed, grid)
    small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(back)
    y = Resize(small, , , grid)"""
BODIES = [ATTENTION.format(flat="by_head", perm=[0, 1, 3, 2]), ATTENTION.format(flat="heads_in_batch", perm=[0, 2, 1])]


def exported_at(body, width, height):
    rows, columns = height // 8, width // 8
    shapes = {"by_head": [1, 2, 4, rows * columns], "heads_in_batch": [2, 4, -1], "grid": [1, 8, rows, columns]}
    return detector(body, size=(width, height), **shapes)


@given(st.sampled_from(BODIES), st.integers(100, 2000), st.integers(100, 2000))
def test_a_fitted_graph_equals_an_export_at_that_size(body, width, height):
    source = exported_at(body, 160, 160)
    fitted = resize(source, fitted_size(source, (width, height)))
    recipe = fitted.spec.recipes[0]
    picture = recipe.place(width, height)
    assert max(picture.width, picture.height) == 160
    assert recipe.width - picture.width < 32 > recipe.height - picture.height
    expected = exported_at(body, recipe.width, recipe.height)
    assert fitted.spec.head == expected.spec.head
    assert_exact(expected, fitted)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, positions)", "fits only the old size"),
        ("w = Reshape(x, windows)\n s = Softmax(w)\n y = Reshape(s, grid)", "into windows"),
        ("a, b = Split<axis=2>(x)\n y = Concat<axis=2>(b, a)", "fixed rows"),
        ("a = Slice(x, start, end, rows)\n y = Add(x, a)", "fixed part"),
        ("p = AveragePool<kernel_shape=[8, 8]>(x)\n y = Mul(x, p)", "fitted to the old size"),
        ("s = ReduceSum(x, rows)\n y = Mul(x, s)", "sums over the image"),
        ("y = CumSum(x, two)", "may depend on the input's size"),
    ],
)
def test_what_is_not_provable_is_refused_with_the_cause(body, cause):
    shapes = {"windows": [1, 8, 2, 32], "grid": [1, 8, 8, 8], "start": [3], "end": [4], "rows": [2], "two": 2}
    with pytest.raises(ModelError, match=cause):
        fit_frame(detector(body, positions=weights(1, 8, 8, 8), **shapes), (1000, 400))


def test_a_model_that_stretches_has_no_padding_to_remove():
    source = detector()
    spec = source.spec.with_recipes((replace(source.spec.recipes[0], fit="stretch"),))
    with pytest.raises(ModelError, match="stretches"):
        fit_frame(replace(source, spec=spec), (1000, 400))


@pytest.mark.parametrize("body", [*BODIES, "rows = Flatten<axis=2>(x) soft = Softmax(rows) y = Reshape(soft, grid)"])
def test_a_freed_batch_gives_each_image_its_lone_result(body):
    source = exported_at(body, 64, 48)
    freed = free_batch(source, 3)
    assert freed.session.fixed_batch is None
    assert_exact(source, freed)
    check_independent(freed, FRAMES)


def test_a_graph_that_mixes_images_fails_the_batch_check():
    source = detector(
        "mean = ReduceMean(x)\n y = Add(x, mean)",
        stem="x = Conv<strides=[8, 8]>(image, plain)",
        plain=np.abs(weights(8, 3, 8, 8)),
    )
    with pytest.raises(VerificationError):
        check_independent(free_batch(source, 3), FRAMES)


def test_an_output_that_does_not_start_with_the_batch_is_named():
    source = detector(head="boxes = Conv(y, box_weights) s = Conv(y, score_weights) scores = Flatten<axis=0>(s)")
    source.model.graph.outputs[1].shape = None
    with pytest.raises(VerificationError, match=r"'scores' has the shape \(1, 576\) for a batch of 3"):
        check_independent(free_batch(source, 3), FRAMES)
