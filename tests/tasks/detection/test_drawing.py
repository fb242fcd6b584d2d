import numpy as np
import pytest

from edgekit import Detections
from edgekit.tasks.detection.drawing import draw


@pytest.mark.parametrize("shape", [(90, 120), (90, 120, 3), (90, 120, 4)])
def test_boxes_are_drawn_on_a_copy(shape):
    frame = np.zeros(shape, np.uint8)
    found = Detections(np.float32([[20, 30, 100, 80]]), np.float32([0.9]), np.array([0]), ("猫",))
    drawn = draw(frame, found)
    assert drawn.shape == (90, 120, 3)
    assert drawn[80, 20:101].any(axis=1).all()
    assert not drawn[40:78, 23:97].any()
    assert not frame.any()
