"""The fast NMS gives exactly what the plain loop gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.tasks.detection.decode import Candidates
from edgekit.tasks.detection.nms import suppress
from tests.support.crowds import crowd, greedy_nms


@given(
    count=st.sampled_from([2, 257, 1500]),
    classes=st.integers(1, 3),
    per_object=st.sampled_from([1, 10, 500]),
    threshold=st.sampled_from([0.0, 0.1, 0.45, 0.7, 0.9, 1.0]),
    limit=st.sampled_from([1, 40, 300, 2000]),
)
def test_nms_equals_the_textbook_loop(count, classes, per_object, threshold, limit):
    scene = crowd(np.random.default_rng(count + limit), count, classes, per_object)
    assert suppress(Candidates(*scene), threshold, limit).tolist() == greedy_nms(*scene, threshold)[:limit]


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.9])
def test_nms_finds_an_overlap_that_only_just_passes(threshold):
    inside, shift = 100 * threshold + 0.01, 100 * (1 - threshold) / (1 + threshold) - 0.01
    for other in ([0, 0, inside, 100], [0, 100 - inside, 100, 100], [shift, 0, 100 + shift, 100]):
        pair = Candidates(np.float32([[0, 0, 100, 100], other]), np.float32([0.9, 0.8]), np.zeros(2, np.int64))
        assert suppress(pair, threshold, 9).tolist() == [0]
