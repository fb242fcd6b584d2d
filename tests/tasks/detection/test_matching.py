"""Matching two networks' detections."""

import numpy as np
import pytest

from edgekit.errors import VerificationError
from edgekit.tasks.detection.detections import Detections
from tests.support.matching import check_same_detections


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
