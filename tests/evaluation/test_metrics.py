import numpy as np
import pytest

from edgekit import Detections
from edgekit.errors import InputError
from edgekit.evaluation import Labels, score

BOX, ELSEWHERE = [0, 0, 100, 100], [200, 200, 300, 300]


def found(*rows):
    table = np.array([[*box, confidence, class_id] for box, confidence, class_id in rows], np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


@pytest.mark.parametrize(
    ("detections", "map50_95", "map50"),
    [
        (found((BOX, 0.9, 0)), 1, 1),
        (found(([0, 0, 100, 72], 0.9, 0)), 0.5, 1),  # passes five of the ten IoU thresholds
        (found((ELSEWHERE, 0.9, 0), (BOX, 0.8, 0)), 0.5, 0.5),
        (found((BOX, 0.9, 0), (ELSEWHERE, 0.8, 0)), 1, 1),
        (found((BOX, 0.9, 1)), 0, 0),
        (found(), 0, 0),
    ],
)
def test_scores_worked_out_by_hand(detections, map50_95, map50):
    scores = score([Labels.of([BOX], [0])], [detections])
    assert (scores.map50_95, scores.map50) == pytest.approx((map50_95, map50))


def test_a_detection_in_a_crowd_is_not_wrong():
    labels = Labels.of([BOX, [150, 150, 400, 400]], [0, 0])
    labels.crowd[1] = True
    scores = score([labels], [found((ELSEWHERE, 0.9, 0), (BOX, 0.8, 0))])
    assert (scores.map50_95, scores.per_class[0].objects) == (pytest.approx(1), 1)


def test_one_models_detections_serve_as_anothers_labels():
    reference = found((BOX, 0.9, 4), ([0, 0, 9, 9], 0.3, 2))
    scores = score([reference, found()], [reference[:1], found()])
    assert (scores.map50_95, scores.small, scores.medium, scores.large) == pytest.approx((0.5, 0, None, 1))
    assert {class_id: one.map50 for class_id, one in scores.per_class.items()} == pytest.approx({2: 0, 4: 1})


def test_labels_with_no_object_are_refused():
    with pytest.raises(InputError, match="no object"):
        score([found()], [found((BOX, 0.9, 0))])


def test_more_poses_than_cocos_limit_are_all_scored():
    poses = found(*(([100 * row, 0, 100 * row + 50, 50], 0.9, 0) for row in range(30)))
    poses.keypoints = np.repeat(np.c_[poses.xyxy[:, :2] + 9, np.ones(30)][:, None], 17, axis=1)
    assert score([poses], [poses]).keypoints.map50_95 == pytest.approx(1)
