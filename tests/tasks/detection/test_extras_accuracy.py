"""On all of coco/val, against Ultralytics on the same files. Run with -s to see the figures."""

import functools
from unittest import mock

import numpy as np
import pytest

import edgekit
from edgekit.evaluation import COCO_OPTIONS, match_classes, read_coco, read_labelled_image, score, score_matched
from edgekit.evaluation.metrics import as_labels
from edgekit.tasks.detection.masks import Masks

pytestmark = pytest.mark.slow

MODELS = {"yolo26n-seg": "segment", "yolo11n-pose": "pose"}


def peers_answers(ultralytics, file, dataset):
    """With masks at the frame's size, and every (box, class) pair a candidate, as in its own validation."""
    model, nms, found = ultralytics.YOLO(file, task=MODELS[file.stem]), ultralytics.utils.nms, []
    options = {"conf": COCO_OPTIONS.conf, "max_det": COCO_OPTIONS.max_det, "retina_masks": True, "verbose": False}
    patient = functools.partial(nms.non_max_suppression, multi_label=True, max_time_img=60)
    with mock.patch.object(nms, "non_max_suppression", patient):
        for frame in map(read_labelled_image, dataset.images):
            (result,) = model.predict(frame, device="cpu", **options)
            table = result.boxes.data.numpy()
            one = edgekit.Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))
            if model.task == "pose":
                one.keypoints = result.keypoints.data.numpy()
            else:
                one.compact_mask = Masks.of(result.masks.data.numpy() if len(one) else np.zeros((0, *frame.shape[:2])))
            found.append(one if model.task == "pose" else as_labels(one))
    return found


def our_answers(bundle, dataset):
    with edgekit.Detector(bundle, COCO_OPTIONS.conf, None, COCO_OPTIONS.max_det, True, "cpu") as detector:
        return [as_labels(detector(read_labelled_image(image))) for image in dataset.images], detector.names


def points(found, names, dataset, peers):
    """The labels have no keypoints, so the peer's poses above 0.25 stand in for them."""
    scores = score_matched(dataset, match_classes(names, dataset), found)
    other = scores.masks or score([one[one.confidence > 0.25] for one in peers], found).keypoints
    return 100 * np.array([scores.map50_95, other.map50_95])


@pytest.mark.parametrize("name", MODELS)
def test_float_and_int8_keep_ultralytics_accuracy(name, ultralytics, data, tmp_path):
    file, dataset = data / f"models/{name}.onnx", read_coco(data / "coco/val.json", data / "coco/val")
    peers, figures = peers_answers(ultralytics, file, dataset), {}
    for precision in ("fp32", "int8"):
        bundle = edgekit.convert(file, tmp_path / precision, precision, data / "coco/calib", build=False)
        found, names = our_answers(bundle, dataset)
        figures[precision] = points(found, names, dataset, peers)
    figures["Ultralytics"] = points(peers, names, dataset, peers)
    print(name, "boxes, then masks or keypoints:", figures)
    assert np.abs(figures["fp32"] - figures["Ultralytics"]).max() <= 0.3
    assert (figures["Ultralytics"] - figures["int8"]).max() <= 0.7
