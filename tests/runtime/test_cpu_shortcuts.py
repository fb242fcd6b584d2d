"""The CPU path's shortcuts give exactly what the plain way gives."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.bundle import Recipe
from edgekit.runtime.frames import describe
from edgekit.runtime.preprocess import preprocess
from edgekit.tasks.detection.decode import Candidates
from edgekit.tasks.detection.nms import suppress
from tests.support.crowds import crowd, greedy_nms


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (7, 1), (20, 33), (360, 640)])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("view", [np.asarray, np.asfortranarray, np.flipud, np.fliplr])
def test_a_third_of_the_size_equals_opencvs_resize(size, channels, view):
    height, width = size
    frame = view(np.random.default_rng(0).integers(0, 256, (3 * height, 3 * width, channels), np.uint8))
    recipe = Recipe("image", width, height, color="bgr", std=(1, 1, 1), layout="nhwc")
    preprocess(describe(frame), recipe, tensor := np.empty(recipe.shape, np.float32))
    assert (tensor == cv2.resize(frame.copy(), (width, height)).reshape(height, width, -1)[..., :3]).all()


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
