"""The box branch runs only near passing cells, and those keep their boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.compiler.network import Results
from edgekit.compiler.passes.lazy_boxes import check_lazy, compute_boxes_lazily
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.decode import THRESHOLD_INPUT
from tests.support.nets import FRAMES, assert_exact, with_branches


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
