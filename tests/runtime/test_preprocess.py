"""The CPU path's shortcuts give exactly what the plain way gives."""

import cv2
import numpy as np
import pytest

from edgekit.bundle import Recipe
from edgekit.runtime.frames import describe
from edgekit.runtime.preprocess import preprocess


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (7, 1), (20, 33), (360, 640)])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("view", [np.asarray, np.asfortranarray, np.flipud, np.fliplr])
def test_a_third_of_the_size_equals_opencvs_resize(size, channels, view):
    height, width = size
    frame = view(np.random.default_rng(0).integers(0, 256, (3 * height, 3 * width, channels), np.uint8))
    recipe = Recipe("image", width, height, color="bgr", std=(1, 1, 1), layout="nhwc")
    preprocess(describe(frame), recipe, tensor := np.empty(recipe.shape, np.float32))
    assert (tensor == cv2.resize(frame.copy(), (width, height)).reshape(height, width, -1)[..., :3]).all()
