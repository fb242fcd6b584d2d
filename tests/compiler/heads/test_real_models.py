"""Trained models with their names and metadata gone, and the recipes that their own confidence points to."""

import numpy as np
import onnx
import pytest

from edgekit import sample
from edgekit.backends.onnx_runtime import Session
from edgekit.errors import ModelError
from edgekit.media.images import find_images, read_image
from edgekit.runtime.preprocess import feed_of
from tests.compiler.heads.real import analysed, anonymous, change_weights, first_conv
from tests.compiler.heads.toys import UNIT_RGB, decoded, recognised

HEADS = {
    "yolov8n": ("ltrb", 16, 80, 0.7),
    "yolov8n-dynamic": ("ltrb", 16, 80, 0.7),
    "yolo26n-e2e": ("ltrb", 1, 80, None),
    "yolo26n-seg": ("ltrb", 1, 80, 0.7),
    "yolo11n-pose": ("ltrb", 16, 1, 0.7),
    "yolov5n-fp16": ("yolov5", 1, 80, 0.6),
    "yolov5n-raw": ("yolov5", 1, 80, 0.6),
    "yolox-nano": ("yolox", 1, 80, 0.65),
    "picodet-s-320": ("ltrb", 8, 80, 0.6),
    "deimv2-atto": ("xyxy", 1, 80, None),
}


@pytest.fixture(scope="module")
def frames(data):
    return [[read_image(path)] for path in find_images(data / "coco/calib")[:96]]


@pytest.mark.parametrize("model", HEADS)
def test_a_head_is_known_without_any_name(model, data, tmp_path):
    head = recognised(anonymous(data / f"models/{model}.onnx"), tmp_path, **UNIT_RGB).network.spec.head
    assert (head.coding, head.bins, head.classes, head.iou) == HEADS[model]


def test_the_cut_model_decodes_a_photograph_as_the_file_does(data, frames):
    path = data / "models/yolov8n.onnx"
    result = analysed(path)
    network = result.network
    assert (network.spec.names[0], set(network.spec.origins.values()), result.notes) == ("person", {"read"}, ())
    (table,) = Session(path.read_bytes()).run(feed_of(frames[0], network.spec.recipes))["output0"]
    boxes, scores = decoded(network, frames[0])
    np.testing.assert_allclose(boxes[:, :2], (table[:2] - table[2:4] / 2).T, atol=0.01)
    np.testing.assert_allclose(boxes[:, 2:], (table[:2] + table[2:4] / 2).T, atol=0.01)
    np.testing.assert_allclose(scores, table[4:].T, atol=1e-4)


def test_a_mask_network_is_not_taken_for_a_detector(data):
    with pytest.raises(ModelError, match="not one that edgekit knows"):
        analysed(data / "thermal/lw-irstnet.onnx")


def test_a_recipe_with_no_standard_is_measured(data, frames, tmp_path):
    spec = recognised(onnx.load(data / "models/picodet-s-320.onnx"), tmp_path, frames).network.spec
    (recipe,) = spec.recipes
    assert (recipe.color, recipe.mean[0], recipe.std[0], recipe.fit) == ("rgb", 123.675, 58.395, "stretch")
    assert spec.head.cell_offset == 0.5
    assert {spec.origins[key] for key in ("color", "mean", "std", "boxes")} == {"measured"}


def test_a_model_that_departs_from_its_family_is_measured(data, frames, tmp_path):
    """YOLOX's standard is BGR from 0 to 255. Its first layer reads four interleaved copies of the image."""
    model = onnx.load(data / "models/yolox-nano.onnx")
    swapped = np.arange(12).reshape(4, 3)[:, ::-1].ravel()
    change_weights(model, first_conv(model), lambda weights: 255 * weights[:, swapped])
    spec = recognised(model, tmp_path, frames, fit="letterbox-top-left").network.spec
    assert (spec.recipes[0].color, spec.recipes[0].std) == ("rgb", (255, 255, 255))
    assert spec.origins["color"] == spec.origins["std"] == "measured"


def test_the_certainty_of_a_saturated_network_is_not_believed(data, frames, tmp_path):
    """Fed pixels 255 times too large, this model reports twenty people in every frame."""
    model = anonymous(data / "models/yolo11n-pose.onnx")
    spec = recognised(model, tmp_path, frames[:8], color="rgb", mean=0, fit="letterbox").network.spec
    assert spec.recipes[0].std == (255, 255, 255)


def test_a_few_frames_do_not_overturn_a_standard_by_chance(data, frames, tmp_path):
    model = onnx.load(data / "models/yolox-nano.onnx")
    for start in range(0, 24, 6):
        spec = recognised(model, tmp_path, frames[start : start + 6], color="bgr", mean=0, std=1).network.spec
        assert spec.recipes[0].fit == "letterbox-top-left"


def test_a_fit_does_not_win_by_making_the_model_see_more(tmp_path):
    """On wide frames, stretching gives this letterboxing model a third more boxes, all false."""
    wide = [[sample.scene(seed).image] for seed in range(16)]
    spec = recognised(anonymous(sample.MODEL), tmp_path, wide, **UNIT_RGB).network.spec
    assert (spec.recipes[0].fit, spec.origins["fit"]) == ("letterbox", "assumed")


def test_frames_that_cannot_tell_lead_to_a_question(data, frames, tmp_path):
    model = onnx.load(data / "models/picodet-s-320.onnx")
    with pytest.raises(ModelError, match="finds too little in the calib= frames"):
        recognised(model, tmp_path, [[np.zeros((240, 320, 3), np.uint8)]] * 3)


def test_the_corner_that_boxes_are_measured_from_is_not_taken_from_the_layout(data, frames, tmp_path):
    """In one output, PicoDet's maps look like NanoDet-Plus's, which measures from another point."""
    model = onnx.load(data / "models/picodet-s-320.onnx")
    names = [output.name for output in model.graph.output]
    for made, parts, axis in (("scores", names[:4], 1), ("boxes", names[4:], 1), ("joined", ["scores", "boxes"], 2)):
        model.graph.node.append(onnx.helper.make_node("Concat", parts, [made], axis=axis))
    del model.graph.output[:]
    model.graph.output.append(onnx.helper.make_tensor_value_info("joined", onnx.TensorProto.FLOAT, None))
    given = {"color": "rgb", "mean": 114, "std": 58, "fit": "stretch"}
    guessed, measured = (recognised(model, tmp_path, samples, **given).network.spec for samples in ((), frames))
    assert (guessed.head.cell_offset, guessed.origins["boxes"]) == (0, "assumed")
    assert (measured.head.cell_offset, measured.origins["boxes"]) == (0.5, "measured")


def test_boxes_in_an_unusual_order_are_refused(data, frames, tmp_path):
    model = onnx.load(data / "models/yolox-nano.onnx")
    for node in model.graph.node:
        if node.op_type == "Conv" and any(t.name == node.input[1] and t.dims[0] == 4 for t in model.graph.initializer):
            change_weights(model, node, lambda weights: weights[[2, 3, 0, 1]])
    with pytest.raises(ModelError, match="do not follow their objects"):
        recognised(model, tmp_path, frames, color="bgr", mean=0, std=1, fit="letterbox-top-left")


def test_standard_anchors_that_do_not_fit_are_refused(data, frames, tmp_path):
    """Swapping a map's anchors between its boxes gives a model trained with other anchors."""
    model = onnx.load(data / "models/yolov5n-raw.onnx")
    heads = {name for node in model.graph.node[-3:] for name in node.input[1:]}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in heads):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.roll(onnx.numpy_helper.to_array(tensor), 85, 0), tensor.name))
    with pytest.raises(ModelError, match=r"standard ones do not fit|do not follow their objects"):
        recognised(model, tmp_path, frames[:12], fit="letterbox", **UNIT_RGB)
