"""Exports of the real architectures, with random weights and no metadata, against their own packages' outputs."""

import numpy as np
import pytest

from edgekit.bundle import Extras
from edgekit.compiler.synthetic import generated_frame
from edgekit.runtime.preprocess import feed_of
from tests.compiler.heads.real import anonymous
from tests.compiler.heads.toys import HEIGHT, UNIT_RGB, WIDTH, decoded, exported, nn, recognised, torch

pytestmark = pytest.mark.slow

IMAGES = [generated_frame(3, 300, 200)]
DFL = {"coding": "ltrb", "bins": 16, "iou": 0.7}
ULTRALYTICS = [
    ("yolov5n", {"opset": 11}, DFL),
    ("yolov8n-p2", {"opset": 10}, DFL),
    ("yolov8n-p6", {"batch": 2}, DFL),
    ("yolov9t", {"dynamic": True}, DFL),
    ("yolo11n", {"opset": 20}, DFL),
    ("yolo12n", {}, DFL),
    ("yolov10n", {"nms": False}, DFL | {"iou": None, "multi_label": True}),
    ("yolo26n-pose", {"nms": False}, {"bins": 1, "iou": None, "extras": Extras("keypoints", 51, "", True, 1, 0.5)}),
    ("yolo26n-obb", {"nms": False}, {"iou": None, "oriented": True}),
    ("yolov8n-obb", {"nms": True}, DFL | {"oriented": True}),
    ("yolov8n", {"nms": True, "iou": 0.55}, DFL | {"iou": 0.55}),
    ("yolov8n-seg", {"nms": True}, DFL | {"extras": Extras("masks", 32, "output1")}),
    ("rtdetr-l", {}, {"coding": "cxcywh", "iou": None}),
]


@pytest.fixture
def ultralytics_export(tmp_path, monkeypatch):
    for name, value in {"AUTOINSTALL": "false", "OFFLINE": "true", "CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"YOLO_{name}", value)
    ultralytics = pytest.importorskip("ultralytics")
    monkeypatch.chdir(tmp_path)

    def export(name, **options):
        model = (ultralytics.RTDETR if "detr" in name else ultralytics.YOLO)(f"{name}.yaml")
        return anonymous(model.export(format="onnx", imgsz=[HEIGHT, WIDTH], simplify=False, **options))

    return export


@pytest.mark.parametrize(("name", "options", "expected"), ULTRALYTICS)
def test_ultralytics(name, options, expected, ultralytics_export, tmp_path):
    model = ultralytics_export(name, **options)
    head = recognised(model, tmp_path, size=(WIDTH, HEIGHT), **UNIT_RGB).network.spec.head
    assert {field: getattr(head, field) for field in expected} == expected
    assert head.classes == 80


def test_torchvision_ssd(tmp_path):
    detection = pytest.importorskip("torchvision.models.detection")
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4).eval()
    network = recognised(exported(model, example=torch.rand(1, 3, 320, 320), opset=11), tmp_path, **UNIT_RGB).network
    head = network.spec.head
    assert (head.classes, head.levels[0].scores.channel, head.iou) == (3, 1, model.nms_thresh)
    with torch.no_grad():
        (result,) = model(*map(torch.from_numpy, feed_of(IMAGES, network.spec.recipes).values()))
    boxes, _ = decoded(network, IMAGES)
    assert np.abs(result["boxes"].numpy()[:, None] - boxes).max(axis=2).min(axis=1).max() < 0.01


class LogitsAndBoxes(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images):
        outputs = self.detector(pixel_values=images)
        return outputs.logits, outputs.pred_boxes


@pytest.mark.parametrize("family", ["RTDetr", "RTDetrV2", "DFine"])
def test_transformers(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(num_labels=7, decoder_layers=2, num_queries=60)
    model = LogitsAndBoxes(getattr(transformers, f"{family}ForObjectDetection")(config)).eval()
    for layer in model.detector.model.decoder.class_embed:  # as after training, most queries see no class
        nn.init.constant_(layer.bias, -6)
    network = recognised(exported(model, example=torch.rand(1, 3, 256, 256)), tmp_path, **UNIT_RGB).network
    head = network.spec.head
    assert (head.classes, head.activation, head.coding, head.iou) == (7, "sigmoid", "cxcywh", None)
