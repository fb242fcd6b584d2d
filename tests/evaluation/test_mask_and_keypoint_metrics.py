import json

import cv2
import numpy as np
import pytest

import edgekit
from edgekit.evaluation import read_coco, read_yolo, score
from edgekit.evaluation.metrics import encode_mask
from edgekit.tasks.detection.masks import Masks

BOX = [10, 10, 40, 20]
SQUARE = [10, 10, 50, 10, 50, 30, 10, 30]
RUNS = {"size": [40, 60], "counts": [410, *[20, 20] * 39, 20, 410]}


@pytest.fixture
def labels(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((40, 60), np.uint8))

    def labels(*objects):
        document = {
            "images": [{"id": 1, "file_name": "a.png"}],
            "annotations": [{"image_id": 1, "category_id": 0, "bbox": BOX} | one for one in objects],
            "categories": [{"id": 0, "name": "a"}],
        }
        (tmp_path / "coco.json").write_text(json.dumps(document))
        return [read_coco(tmp_path / "coco.json", tmp_path).images[0].labels]

    return labels


def found(**shapes):
    return [edgekit.Detections(np.float32([[10, 10, 50, 30]]), np.float32([0.9]), np.zeros(1, np.int64), **shapes)]


def masked():
    """An IoU of 0.725 with the label, which passes five of the ten thresholds."""
    mask = np.zeros((1, 40, 60), bool)
    mask[0, 10:30, 10:39] = True
    return found(compact_mask=Masks.of(mask))


@pytest.mark.parametrize("form", ["polygon", "as text", "with a stray point", "runs", "compressed"])
def test_every_encoding_of_a_mask_gives_the_known_score(labels, form):
    compressed = RUNS | {"counts": encode_mask(RUNS, 60, 40)["counts"].decode()}
    forms = {"polygon": [SQUARE], "with a stray point": [[1, 1, 2, 2], SQUARE], "runs": RUNS, "compressed": compressed}
    forms["as text"] = [list(map(str, SQUARE))]
    scores = score(labels({"segmentation": forms[form]}), masked())
    assert (scores.map50_95, scores.masks.map50_95, scores.keypoints) == (pytest.approx(1), pytest.approx(0.5), None)


def test_yolo_polygons_are_masks(labels, tmp_path):
    (tmp_path / "a.txt").write_text("0 " + " ".join(map(str, np.divide(SQUARE, (60, 40) * 4))))
    assert score([read_yolo(tmp_path).images[0].labels], masked()).masks.map50_95 == pytest.approx(0.5)


def test_an_object_with_no_mask_is_left_out_and_told(labels, caplog):
    truth = labels({"segmentation": [SQUARE]}, {"bbox": [0, 32, 9, 8], "segmentation": []})
    assert score(truth, masked()).masks.map50_95 == pytest.approx(0.5)
    assert "1 labelled objects have no mask" in caplog.text


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ({}, "have none"),
        ({"segmentation": None}, "have none"),
        ({"segmentation": "round"}, "not usable"),
        ({"segmentation": SQUARE}, "not usable"),
        ({"segmentation": [SQUARE[:-1]]}, "pairs of x and y"),
        ({"segmentation": [[*SQUARE, 1e9, 0]]}, "in the image's pixels"),
        ({"segmentation": [np.divide(SQUARE, 100).tolist()]}, "in the image's pixels"),
        ({"segmentation": RUNS | {"size": [60, 40]}}, "its size is"),
        ({"segmentation": RUNS | {"counts": [410, 20]}}, "cover 430 of the 2400"),
        ({"segmentation": RUNS | {"counts": "j<d0"}}, "not usable"),
        ({"segmentation": RUNS | {"counts": "ooooo1ooooo1"}}, "not usable"),
    ],
)
def test_unusable_masks_leave_the_box_score_and_say_why(labels, caplog, label, cause):
    scores = score(labels(label), masked())
    assert (scores.map50_95, scores.masks) == (pytest.approx(1), None)
    assert cause in caplog.text


@pytest.mark.parametrize(("count", "spread"), [(17, 0.052), (4, 0.5)])
def test_keypoints_give_the_known_score(labels, count, spread):
    """Only the first point is labelled, and it is missed by as much as gives an OKS of 0.72."""
    points = np.zeros((1, count, 3), np.float32)
    points[0, 0] = 20 + spread * np.sqrt(-2 * 800 * np.log(0.72)), 20, 0.9
    truth = labels({"keypoints": [20, 20, 2] + [0] * 3 * (count - 1)}, {"bbox": [0, 32, 9, 8]})
    scores = score(truth, found(keypoints=points)).keypoints
    assert (scores.map50_95, scores.small, scores.large) == (pytest.approx(0.5), pytest.approx(0.5), None)


@pytest.mark.parametrize(
    ("label", "cause"),
    [({}, "have none"), ({"keypoints": [1, 1, 2]}, "a label has 3"), ({"keypoints": [0.5, 0.5, 2] * 4}, "fractions")],
)
def test_keypoints_that_do_not_fit_are_told(labels, caplog, label, cause):
    assert score(labels(label), found(keypoints=np.ones((1, 4, 3), np.float32))).keypoints is None
    assert cause in caplog.text
