# ruff: noqa: E402
import json
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from edgekit.bundle import Recipe
from edgekit.errors import InputError, ModelError
from engines import __main__ as commands
from engines.catalogue import DESIGNS
from engines.training.batches import Example, augmented_batch, fitted
from engines.training.iou import complete_iou_loss, pi_iou_loss
from engines.training.loop import Schedule, train
from engines.training.loss import assign
from engines.training.sources import coco_source, generated, generated_source
from engines.weights import FOLDER, Trained

DETECTORS = ["dci-net-reduced", "ff-yolo-reduced", "ds-myolo-reduced", "madenet-reduced"]
TRUE = torch.tensor([[0.0, 0, 10, 20]])


def test_pi_iou_matches_a_case_worked_by_hand():
    # Halved about their centres, the boxes are 5x10 and lie 2 apart: 30 shared of 70. Two edges are off by 2 of 10.
    loss = pi_iou_loss(TRUE + torch.tensor([2, 0, 2, 0]), TRUE, ratio=0.5)
    assert loss.item() == pytest.approx(1 - 30 / 70 + 1 - math.exp(-(0.1**2)))


@pytest.mark.parametrize("loss", [pi_iou_loss, complete_iou_loss])
def test_a_box_loss_is_zero_on_the_object_and_pulls_a_box_that_misses_it(loss):
    assert loss(TRUE, TRUE).item() == pytest.approx(0, abs=1e-6)
    shift = torch.tensor(15.0, requires_grad=True)
    loss(TRUE + shift * torch.tensor([1, 0, 1, 0]), TRUE).backward()
    assert shift.grad > 0


@given(st.integers(20, 300), st.integers(20, 300), st.integers(0, 99), st.sampled_from([(64, 48), (96, 64)]))
def test_boxes_follow_their_pixels_through_fit_crop_and_mirror(width, height, seed, crop):
    image, box = np.zeros((height, width, 3), np.uint8), [width // 8, height // 2, width // 2, height * 7 // 8]
    image[box[1] : box[3], box[0] : box[2], 2] = 255
    example = fitted(Example([image], np.array([box], np.float32), np.array([1])), [Recipe("x", 96, 64, pad=0)])
    images, boxes, labels = augmented_batch(np.random.default_rng(seed), [example] * 4, crop, classes=2)
    for picture, (found,), (label,) in zip(images[0], boxes, labels, strict=True):
        if label[1]:
            rows, columns = np.nonzero(picture[0].numpy() > 0.3)
            np.testing.assert_allclose(found, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.1)


@pytest.fixture(scope="module", params=DETECTORS)
def head(request):
    return DESIGNS[request.param].build(1).head


@given(corner=st.tuples(st.floats(0, 64), st.floats(0, 64)), size=st.tuples(st.floats(0.5, 64), st.floats(0.5, 64)))
def test_every_object_gets_a_cell_and_padding_gets_none(head, corner, size):
    cells = head.cells([torch.empty(1, 1, 128 // stride, 128 // stride) for stride in head.strides])
    boxes = torch.tensor([[[60.0, 60, 70, 70], [*corner, corner[0] + size[0], corner[1] + size[1]]]])
    positive, owner = assign(boxes, torch.tensor([[False, True]]), cells, head.reach)
    assert set(owner[positive].tolist()) == {1}


@pytest.mark.parametrize("network", DETECTORS)
def test_training_lowers_the_loss(network):
    design = DESIGNS[network]
    torch.manual_seed(0)
    source = generated_source(len(design.inputs), 64, zoom=3)._replace(length=1)
    recipes = [Recipe(name, 64, 64) for name in design.inputs]
    losses = list(train(design.build(5), recipes, source, Schedule(14, 2, 0.01, box_loss=design.schedule.box_loss)))
    assert np.mean(losses[-3:]) < 0.9 * np.mean(losses[:3])


@pytest.fixture
def labelled(tmp_path):
    """Two cameras' images: the first has an object and a crowd, and the second has nothing."""
    for index in range(2):
        for camera, image in zip(("rgb", "thermal"), generated(index, 2, 64, 2).images, strict=True):
            (tmp_path / camera).mkdir(exist_ok=True)
            cv2.imwrite(str(tmp_path / camera / f"{index}.png"), image)
    document = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(2)],
        "categories": [{"id": 90, "name": "cone"}, {"id": 7, "name": "person"}],
        "annotations": [
            {"image_id": 0, "category_id": 90, "bbox": [4, 6, 20, 10]},
            {"image_id": 0, "category_id": 7, "bbox": [0, 0, 30, 30], "iscrowd": 1},
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(document))
    return tmp_path / "labels.json"


def test_coco_categories_become_classes_in_order_and_crowds_are_left_out(labelled):
    source = coco_source(labelled, labelled.parent / "rgb", ["images"])
    assert source.names == ("person", "cone")
    assert (source.read(0).xyxy.tolist(), source.read(0).class_id.tolist()) == ([[4, 6, 24, 16]], [1])
    assert len(source.read(1).xyxy) == 0


def test_weights_trained_on_coco_keep_their_names_and_need_the_users_frames_for_int8(labelled, tmp_path):
    commands.train("madenet-reduced", tmp_path / "own.npz", labelled, labelled.parent, steps=3, batch=2)
    assert Trained.load(tmp_path / "own.npz").names == ("person", "cone")
    with pytest.raises(InputError, match="Pass --calib"):
        commands.deploy(tmp_path / "own.npz", tmp_path / "bundles")


@pytest.mark.parametrize(
    ("network", "output", "message"),
    [("yolo", "w.npz", "no network 'yolo'"), ("stnet-reduced", "w.npz", "masks"), ("sample", "no/w.npz", "cannot go")],
)
def test_a_training_that_cannot_end_well_does_not_start(tmp_path, network, output, message):
    with pytest.raises(InputError, match=message):
        commands.train(network, tmp_path / output)


@pytest.mark.parametrize("variance", [0.5, 1e6])
def test_weights_survive_their_file_even_beyond_float16(tmp_path, variance):
    model = DESIGNS["sample"].build(2)
    model.backbone.stages[0][1].running_var.fill_(variance)
    Trained("sample", model, ("a", "b"), generated=True).save(tmp_path / "w.npz")
    torch.testing.assert_close(
        Trained.load(tmp_path / "w.npz").model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-6
    )


def test_weights_of_another_layout_are_refused(tmp_path):
    Trained("sample", DESIGNS["ff-yolo-reduced"].build(1), ("a",), generated=True).save(tmp_path / "w.npz")
    with pytest.raises(ModelError, match="another version of sample"):
        Trained.load(tmp_path / "w.npz")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:5000], lambda b: b[:5000] + bytes(9) + b[5009:]])
def test_damaged_weights_are_refused(tmp_path, damage):
    (tmp_path / "w.npz").write_bytes(damage((FOLDER / "ff-yolo-reduced.npz").read_bytes()))
    with pytest.raises(ModelError, match="is damaged"):
        Trained.load(tmp_path / "w.npz")
