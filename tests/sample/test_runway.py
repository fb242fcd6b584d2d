import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgekit
from edgekit import sample
from edgekit.evaluation import Labels, score
from edgekit.tasks.detection.nms import iou


@given(st.integers(0, 2**32), st.integers(1, 400), st.integers(1, 400))
def test_a_scene_of_any_size_repeats_and_keeps_its_debris_apart_and_in_view(seed, width, height):
    image, xyxy, class_id = sample.scene(seed, width, height)
    assert (image.shape, image.dtype, xyxy.shape) == ((height, width, 3), np.uint8, (len(class_id), 4))
    np.testing.assert_array_equal(image, sample.scene(seed, width, height).image)
    assert ((xyxy >= 0) & (xyxy <= (width, height) * 2)).all()
    np.testing.assert_allclose(iou(xyxy[:, None], xyxy), np.eye(len(xyxy)), atol=1e-4)


def test_a_box_fits_what_was_drawn():
    pieces = [
        (scene.image, box)
        for scene in map(sample.scene, range(10))
        for box in scene.xyxy[scene.class_id == sample.NAMES.index("rubber")].round().astype(int)
    ]
    assert len(pieces) > 5
    for image, (left, top, right, bottom) in pieces:
        rows, columns = np.nonzero(image[top - 4 : bottom + 4, left - 4 : right + 4].max(axis=2) < 38)
        drawn = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) - 4
        np.testing.assert_allclose(drawn, [0, 0, right - left, bottom - top], atol=2)


def test_an_empty_frame_size_is_refused():
    with pytest.raises(edgekit.EdgekitError, match="0x360"):
        sample.scene(0, width=0)


def test_the_sample_is_small_and_has_what_a_real_yolo_has():
    assert sample.MODEL.stat().st_size < 1_500_000
    graph = onnx.load(sample.MODEL).graph
    assert {"Split", "Concat", "Add", "MaxPool", "Resize", "Softmax"} <= {node.op_type for node in graph.node}
    assert [size.dim_value for size in graph.output[0].type.tensor_type.shape.dim] == [1, 4 + len(sample.NAMES), 2100]


def test_the_sample_finds_unseen_debris_confidently_in_int8(tmp_path):
    frames = sample.save_scenes(tmp_path / "frames")
    bundle = edgekit.convert(sample.MODEL, tmp_path / "sample.edgekit", "int8", calib=frames, build=False)
    assert "assumed" not in bundle.manifest.spec.origins.values()
    scenes = [sample.scene(seed) for seed in range(100, 130)]
    with edgekit.Detector(bundle.path, conf=0.5, device="cpu") as detector:
        assert (detector.names, detector.precision) == (sample.NAMES, "int8")
        found = detector([scene.image for scene in scenes])
    scores = score([Labels.of(scene.xyxy, scene.class_id) for scene in scenes], found)
    assert scores.map50 > 0.98
    assert scores.map50_95 > 0.85
    assert np.median(np.concatenate([one.confidence for one in found])) > 0.9
