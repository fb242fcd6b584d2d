"""Real models, converted with nothing but calibration frames, score what their own code scores."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import edgekit
from edgekit.evaluation import COCO_OPTIONS, evaluate, match_classes, read_coco, read_labelled_image, score_matched
from tests.compiler.heads.real import anonymous

pytestmark = pytest.mark.slow

REFERENCE_MAP = {
    "picodet-s-320": 29.49,
    "yolox-nano": 28.03,
    "deimv2-atto": 24.98,
    "yolov5n-raw": 30.03,
    "yolov5n-fp16": 30.00,
    "yolo26n-e2e": 44.07,
    "yolo26n-seg": 42.88,
    "yolo11n-pose": 43.90,
    "yolov8n": 40.05,
    "yolov8n-dynamic": 40.05,
}
DETR = "facebook/detr-resnet-50"
SCORING = {key: getattr(COCO_OPTIONS, key) for key in ("conf", "max_det", "multi_label")}


@pytest.fixture(scope="module")
def labelled(data):
    return read_coco(data / "coco/val.json", data / "coco/val")


@pytest.mark.parametrize("model", REFERENCE_MAP)
@pytest.mark.parametrize("naming", ["anonymous", "original"])
def test_a_model_needs_only_calibration_frames(model, naming, data, labelled, tmp_path):
    path = data / f"models/{model}.onnx"
    if naming == "anonymous":
        onnx.save(anonymous(path), path := tmp_path / "model.onnx")
    bundle = edgekit.convert(path, tmp_path / "bundle", calib=data / "coco/calib", build=False)
    # The pose model's one class has no name once its metadata is gone.
    classes = {0: 1} if model == "yolo11n-pose" else match_classes(bundle.manifest.spec.names, labelled)
    with edgekit.Detector(bundle.path, device="cpu", **SCORING) as detector:
        points = 100 * evaluate(detector, labelled, classes).map50_95
    print(f"\n{model}, {naming}: {points:.2f} against {REFERENCE_MAP[model]:.2f}")
    assert points == pytest.approx(REFERENCE_MAP[model], abs=0.3)


def test_detr_from_the_hub_scores_as_transformers_does(labelled, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    labelled = replace(labelled, images=labelled.images[:100])
    bundle = edgekit.convert(f"hf://{DETR}", tmp_path / "bundle", build=False)
    spec = bundle.manifest.spec
    classes = match_classes(spec.names, labelled)
    with edgekit.Detector(bundle.path, device="cpu", **SCORING) as detector:
        ours = 100 * evaluate(detector, labelled, classes).map50_95

    size = {"width": spec.recipes[0].width, "height": spec.recipes[0].height}
    processor = transformers.AutoImageProcessor.from_pretrained(DETR, size=size)
    model = transformers.AutoModelForObjectDetection.from_pretrained(DETR).eval()
    found = []
    for image in labelled.images:
        frame = np.ascontiguousarray(read_labelled_image(image)[..., ::-1])
        with torch.no_grad():
            outputs = model(**processor(images=frame, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, COCO_OPTIONS.conf, [frame.shape[:2]])
        found.append(edgekit.Detections(*(result[key].numpy() for key in ("boxes", "scores", "labels"))))
    theirs = 100 * score_matched(labelled, classes, found).map50_95
    print(f"\n{DETR} at {size}: {ours:.2f} against {theirs:.2f}")
    assert ours == pytest.approx(theirs, abs=0.5)
