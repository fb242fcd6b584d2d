"""From an ONNX file to results, against what the source graph itself gives."""

import json
import math
import shutil

import cv2
import numpy as np
import onnx
import pytest

import edgekit
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import Recipe
from edgekit.compiler.synthetic import generated_frame
from edgekit.media.images import read_image
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.task import CallOptions
from tests.compiler.heads import toys
from tests.compiler.heads.toys import HEIGHT, UNIT_RGB, WIDTH, cells, centred, exported, recognised, rows, torch
from tests.support.backends import ON_A_GPU, detector_on
from tests.support.cli import run_cli
from tests.support.matching import check_close
from tests.support.shapes import assert_same_shapes, polygon_nms

FRAME = generated_frame(7, WIDTH, HEIGHT)
EVERY = CallOptions(0, max_det=10_000, suppress=False)


def places(toy, maps):
    """Each box's cell and stride, and its extra channels."""
    grid = torch.cat([cells(level[0]) for level in maps])
    stride = torch.cat([torch.full((len(cells(level[0])), 1), at) for level, at in zip(maps, toy.strides, strict=True)])
    return grid, stride, torch.cat([rows(level[-1]) for level in maps], 1)


def pose(gain, offset, width):
    def ending(toy, maps):
        (xyxy, scores), (grid, stride, raw) = toy.decode(maps), places(toy, maps)
        raw = raw.reshape(raw.shape[0], raw.shape[1], -1, width)
        points = torch.cat(
            [(raw[..., :2] * gain + offset + grid[:, None]) * stride[:, None], raw[..., 2:].sigmoid()], 3
        )
        return torch.cat([centred(xyxy), scores, points.flatten(2)], 2)

    return toys.distances(3, ending, extra=6)


def oriented(activate, classes=3):
    def ending(toy, maps):
        (xyxy, scores), (grid, stride, raw) = toy.decode(maps), places(toy, maps)
        box, pivot, angle = centred(xyxy), (grid + 0.5) * stride, activate(raw)
        x, y = (box[..., :2] - pivot).split(1, 2)
        centre = torch.cat([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], 2) + pivot
        return torch.cat([centre, box[..., 2:], scores, angle], 2)

    return toys.distances(classes, ending, extra=1)


def with_prototypes(toy, count):
    toy.prototypes, table = torch.nn.Conv2d(3, count, 4, 4), toy.forward
    toy.forward = lambda x: (table(x), toy.prototypes(x - 0.5).tanh())
    return toy


def masks(activate=lambda raw: raw):
    def ending(toy, maps):
        xyxy, scores = toy.decode(maps)
        return torch.cat([centred(xyxy), scores, activate(places(toy, maps)[2])], 2)

    return with_prototypes(toys.distances(3, ending, extra=6), 6)


def anchored_masks():
    def ending(toy, maps):
        tables = [raw.reshape(raw.shape[0], 3, 40, *raw.shape[2:]) for (raw,) in maps]
        xyxy, scores, objectness = toy.decode([[table[:, :, :8].flatten(1, 2)] for table in tables])
        weights = torch.cat([table[:, :, 8:].flatten(3).transpose(2, 3).flatten(1, 2) for table in tables], 1)
        return torch.cat([centred(xyxy), objectness, scores, weights], 2)

    return with_prototypes(
        toys.Toy([([0] * 4 + [-1] * 4 + [0] * 32) * 3], toys.anchored(3, None).decode_level, ending), 32
    )


def beside_the_source(toy, tmp_path):
    """Our best results, the source's rows for the same cells, and the source's other outputs."""
    network = recognised(exported(toy), tmp_path, **UNIT_RGB).network
    head, found = network.spec.head, network.detect([FRAME], EVERY)[:12]
    with torch.no_grad():
        outputs = toy(*map(torch.from_numpy, feed_of([FRAME], network.spec.recipes).values()))
    table, *others = (one[0].numpy() for one in (outputs if isinstance(outputs, tuple) else [outputs]))
    scores = table[:, 5:8] * table[:, 4:5] if head.coding == "yolov5" else table[:, 4 : 4 + head.classes]
    return found, table[np.argsort(-scores.max(axis=1), kind="stable")[:12]], *others


@pytest.mark.parametrize(("gain", "offset", "width"), [(2, 0, 3), (1, 0.5, 3), (2, 0, 2)])
def test_keypoints(gain, offset, width, tmp_path):
    found, table = beside_the_source(pose(gain, offset, width), tmp_path)
    expected = table[:, 7:].reshape(len(table), -1, width).clip(0, (WIDTH, HEIGHT, 1)[:width])
    np.testing.assert_allclose(found.keypoints[..., :width], expected, atol=1e-3)
    assert width == 3 or (found.keypoints[..., 2] == 1).all()


@pytest.mark.parametrize(("activate", "classes"), [(lambda raw: (raw.sigmoid() - 0.25) * math.pi, 1), (torch.clone, 3)])
def test_oriented_boxes(activate, classes, tmp_path):
    found, table = beside_the_source(oriented(activate, classes), tmp_path)
    expected = [cv2.boxPoints((row[:2], row[2:4], math.degrees(row[-1])))[[1, 2, 3, 0]] for row in table.tolist()]
    np.testing.assert_allclose(found.xyxyxyxy, expected, atol=0.01)


@pytest.mark.parametrize("toy", [masks, anchored_masks])
def test_masks(toy, tmp_path):
    found, table, prototypes = beside_the_source(toy(), tmp_path)
    for mask, row, box in zip(found.mask, table, found.xyxy.round().astype(int), strict=True):
        whole = cv2.resize(np.tensordot(row[-len(prototypes) :], prototypes, 1), (WIDTH, HEIGHT)) > 0
        assert (mask != whole)[box[1] : box[3], box[0] : box[2]].sum() <= 1
    assert found.mask.any()


@pytest.mark.parametrize("toy", [lambda: masks(torch.tanh), lambda: pose(3, 0, 3)])
def test_another_coding_is_left_out_and_never_guessed(toy, tmp_path):
    result = recognised(exported(toy()), tmp_path)
    assert result.network.spec.head.extras is None
    assert any("Only its boxes are returned" in note for note in result.notes)


@pytest.mark.parametrize("toy", [anchored_masks, lambda: pose(2, 0, 3), lambda: oriented(torch.clone)])
def test_fitting_batching_and_pruning_keep_the_shapes(toy, tmp_path):
    """The toys' cells see only their own pixels, so less padding changes nothing in the picture."""
    onnx.save(exported(toy()), tmp_path / "toy.onnx")
    settings = {"fit": "letterbox-top-left", "build": False, **UNIT_RGB}
    bundle = edgekit.convert(
        tmp_path / "toy.onnx", tmp_path / "toy", frame=(WIDTH, 96), batch=2, classes=[1, 2], **settings
    )
    assert (bundle.manifest.report["dropped"], bundle.manifest.spec.recipes[0].height) == ({}, 96)
    frames = [FRAME[:96], FRAME[32:]]
    with detector_on("cpu", bundle, conf=0) as on_cpu, detector_on("emulated", bundle, conf=0) as on_gpu:
        for found, frame in zip(on_gpu(frames), frames, strict=True):
            assert_same_shapes(found[:5], on_cpu(frame)[:5], pixels=0.01)
    packaged = run_cli("package", bundle.path, "-o", tmp_path / "package")
    oriented_head = bundle.manifest.spec.head.oriented
    assert (packaged.code, "Detector" in packaged.err) == (oriented_head, True)


@pytest.fixture(scope="module", params=["yolo26n-seg", "yolo11n-pose"])
def real(request, data, tmp_path_factory):
    file, output = data / f"models/{request.param}.onnx", tmp_path_factory.mktemp("real") / "model.edgekit"
    return file, edgekit.convert(file, output, "fp32", frame=(640, 320), build=False)


@pytest.fixture(scope="module")
def people(data):
    """The photograph with the most large people, and the COCO file of it alone."""
    labels = json.loads((data / "coco/val.json").read_text())
    large = [one["image_id"] for one in labels["annotations"] if one["category_id"] == 1 and one["area"] > 96**2]
    image = max(labels["images"], key=lambda image: large.count(image["id"]))
    own = [one for one in labels["annotations"] if one["image_id"] == image["id"]]
    return data / "coco/val" / image["file_name"], labels | {"images": [image], "annotations": own}


def test_a_real_model_from_the_command_line(real, people, tmp_path):
    (file, bundle), (photo, labels) = real, people
    assert "compute boxes lazily (CPU)" in bundle.manifest.report["rewrites"]
    assert not any("Only its" in note for note in bundle.manifest.report["notes"])
    name, key = ("masks", "mask") if "seg" in file.name else ("keypoints", "keypoints")
    records = json.loads(run_cli("detect", bundle.path, photo, "--json", "--device", "cpu").out)["detections"]
    assert len(records) > 2
    if name == "keypoints":  # the labels have none, so its own stand in
        poses = [(one["xyxy"], np.ravel(one[key]).tolist()) for one in records]
        common = {"image_id": labels["images"][0]["id"], "category_id": 1}
        made = [common | {"bbox": [x, y, r - x, b - y], "keypoints": points} for (x, y, r, b), points in poses]
        labels = labels | {"annotations": made}
    else:
        assert {sum(one[key]["counts"]) for one in records} == {math.prod(read_image(photo).shape[:2])}
    (tmp_path / "coco.json").write_text(json.dumps(labels))
    shutil.copy(photo, tmp_path)
    command = "eval", bundle.path, "--coco", tmp_path / "coco.json", "--images", tmp_path, "--device", "cpu"
    assert json.loads(run_cli(*command, "--json").out)[name]["map50"] > 0.4
    assert name in run_cli(*command, "--per-class").out


@pytest.mark.parametrize("backend", ON_A_GPU)
def test_a_real_model_on_a_gpu(backend, real, people):
    frames = [read_image(people[0]), cv2.resize(read_image(people[0]), (1920, 1080))]
    with detector_on(backend, real[1], conf=0.1) as on_gpu, detector_on("cpu", real[1], conf=0.1) as on_cpu:
        assert check_close(on_cpu(frames), on_gpu(frames), 0.95) > 0.9
        assert check_close([on_cpu(frames[1], tile=True)], [on_gpu(frames[1], tile=True)], 0.9) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo11n-obb", "yolo26n-obb"])
def test_oriented_architectures_equal_a_polygon_library(name, ultralytics, data, tmp_path):
    """Random weights, with each layer's outputs normalised on the scene so that boxes and angles vary."""
    pytest.importorskip("shapely")
    frame = cv2.resize(read_image(data / "aerial/P0706.png"), (256, 256), interpolation=cv2.INTER_AREA)
    torch.manual_seed(0)
    model = ultralytics.YOLO(f"{name}.yaml")
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    for branch in model.model.model[-1].cv3:  # ONNX Runtime's sigmoid is too coarse to order scores near zero
        branch[-1].bias.data.fill_(-3)
    with torch.no_grad():
        model.model.train()(torch.from_numpy(frame[None, ..., ::-1] / np.float32(255)).permute(0, 3, 1, 2))
    file = model.export(format="onnx", imgsz=256, simplify=False, end2end=False)
    bundle = edgekit.convert(file, tmp_path / "obb.edgekit", "fp32", build=False)
    table = Session(onnx.load(file).SerializeToString()).run(feed_of([frame], [Recipe("images", 256, 256)]))
    table = table["output0"][0].T
    best = np.sort(table[:, 4:-1].max(axis=1))[::-1]
    conf = float(best[299] + best[300]) / 2
    table = table[table[:, 4:-1].max(axis=1) > conf]
    corners = ultralytics.utils.ops.xywhr2xyxyxyxy(table[:, [0, 1, 2, 3, -1]])
    for iou in (0.1, 0.3, 0.7):
        kept = polygon_nms(corners, table[:, 4:-1].max(axis=1), table[:, 4:-1].argmax(axis=1), iou)
        assert 5 < len(kept) < len(table) or iou == 0.7
        for backend in ("cpu", "emulated"):
            found = detector_on(backend, bundle, conf=conf, iou=iou)(frame)
            gaps = np.abs(found.xyxyxyxy[:, None, :, None] - corners[kept][:, None]).max(axis=4).min(axis=3).max(axis=2)
            assert len(found) == len(kept) == len(set(gaps.argmin(axis=1)))
            assert gaps.min(axis=1).max() < 0.05
