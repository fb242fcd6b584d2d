"""Trained networks on photographs: the CUDA path gives the CPU path's detections."""

import functools

import cv2
import numpy as np
import pytest

import edgekit
from edgekit import sample
from edgekit.tasks.detection.nms import iou
from tests.support.backends import ON_A_GPU, detector_on

# The least IoU, the largest difference in score, and the share of confident detections that must agree so well.
AGREEMENT = {"fp32": (0.99, 0.01, 1.0), "fp16": (0.95, 0.02, 0.97), "int8": (0.7, 0.2, 0.9)}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def convert(model, precision, calib):
        output = tmp_path_factory.mktemp("real") / "model.edgekit"
        return edgekit.convert(model, output, precision=precision, calib=calib, build=False)

    return convert


def assert_agreement(backend, bundle, precision, frames):
    least_iou, score_gap, share = AGREEMENT[precision]
    agreed = []
    with detector_on(backend, bundle, conf=0.1) as on_gpu, detector_on("cpu", bundle, conf=0.1) as on_cpu:
        assert on_gpu.precision == precision
        for pair in zip(on_gpu(frames), on_cpu(frames), strict=True):
            for one, other in (pair, pair[::-1]):
                one = one[one.confidence > 0.3]
                alike = (one.class_id[:, None] == other.class_id) & (iou(one.xyxy[:, None], other.xyxy) >= least_iou)
                agreed += (alike & (np.abs(one.confidence[:, None] - other.confidence) <= score_gap)).any(1).tolist()
    print(f"{np.mean(agreed):.2%} of {len(agreed)} detections agree")
    assert len(agreed) > 2 * len(frames)
    assert np.mean(agreed) >= share


@pytest.mark.parametrize("backend", ["emulated", *ON_A_GPU])
def test_the_embedded_sample(backend, converted):
    frames = [sample.scene(seed, 1280, 720).image for seed in range(3)]
    assert_agreement(backend, converted(sample.MODEL, "fp32", None), "fp32", frames)


@pytest.mark.parametrize("backend", ON_A_GPU)
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("yolov8n", "fp32"),
        ("yolov8n", "fp16"),
        ("yolov8n", "int8"),
        ("yolo26n-e2e", "fp32"),
        ("yolo26n-e2e", "fp16"),
        ("yolov5n-fp16", "fp32"),
        ("yolov5n-fp16", "fp16"),
    ],
)
def test_published_models(backend, converted, data, model, precision):
    bundle = converted(data / f"models/{model}.onnx", precision, data / "coco/calib" if precision == "int8" else None)
    frames = [cv2.imread(str(path)) for path in sorted((data / "coco/val").glob("*.jpg"))[:40]]
    assert_agreement(backend, bundle, precision, frames)
