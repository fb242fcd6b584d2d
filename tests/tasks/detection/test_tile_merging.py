import itertools

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgekit
from edgekit.bundle import Recipe
from edgekit.runtime.tiling import Tiling, regions
from edgekit.tasks.detection.tile_merging import merge_tiles
from tests.scene.sequences import boxes
from tests.support.backends import assert_same

RECIPE = Recipe("image", 640, 384)
TWO_TILES = [(0, 0, 180, 100), (0, 0, 100, 100), (80, 0, 100, 100)]


def merged(*parts, max_det=300):
    return merge_tiles(parts, TWO_TILES, max_det, Tiling.match)


def test_a_whole_box_beats_a_more_confident_piece():
    found = merged(boxes(), boxes((90, 10, 100, 30), confidence=0.9), boxes((90, 10, 150, 31), confidence=0.6))
    assert_same(found, boxes((90, 10, 150, 31), confidence=0.9))


def test_pieces_are_joined_where_no_region_saw_the_whole():
    assert_same(merged(boxes(), boxes((20, 10, 100, 30)), boxes((80, 10, 170, 30))), boxes((20, 10, 170, 30)))


def test_a_small_object_in_front_of_a_large_one_stays():
    assert len(merged(boxes((5, 5, 70, 95)), boxes((20, 60, 35, 90)), boxes())) == 2


LARGE, PART = (20, 5, 170, 95), (40, 60, 100, 90)  # the part ends at the first tile's seam
RIGHT = (80, 5, 170, 95)  # the second tile's view of the large object


def test_a_part_that_a_tile_takes_for_an_object_is_dropped():
    found = merged(boxes(LARGE, confidence=0.9), boxes(PART), boxes(RIGHT), max_det=1)
    assert_same(found, boxes(LARGE, confidence=0.9))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        pytest.param(boxes((85, 60, 100, 90)), boxes((85, 60, 110, 90), RIGHT), id="the next tile sees it whole"),
        pytest.param(boxes((40, 60, 70, 90)), boxes(RIGHT), id="no seam cuts it"),
        pytest.param(boxes(PART), boxes(), id="no tile confirms the large one"),
        pytest.param(boxes(PART, (20, 5, 100, 95)), boxes(RIGHT), id="its tile sees both"),
        pytest.param(boxes(PART, confidence=0.95), boxes(RIGHT), id="it is the more confident"),
        pytest.param(boxes((2, 60, 100, 100)), boxes(RIGHT), id="it reaches outside"),
        pytest.param(boxes(PART, class_id=1), boxes(RIGHT), id="it has another class"),
    ],
)
def test_an_object_in_front_of_a_large_one_stays(left, right):
    assert len(merged(boxes(LARGE, confidence=0.9), left, right)) == 2


BANNER = regions(1600, 640, 640, RECIPE)  # three tiles, with seams at 480, 640, 960 and 1120
TRAIN, DOOR = (100, 20, 1500, 620), (700, 200, 900, 400)


def with_train(box, confidence, seen_by=(2,), train_seen_by=(0, 1, 2, 3)):
    """The count of objects, where these regions find `box` and those a train, each as far as it sees."""
    parts = [[boxes()] for _ in BANNER]
    for shape, level, places in ((TRAIN, 0.9, train_seen_by), (box, confidence, seen_by)):
        for place in places:
            x, y, width, height = BANNER[place]
            parts[place].append(boxes(np.clip(shape, (x, y) * 2, (x + width, y + height) * 2), confidence=level))
    return len(merge_tiles([edgekit.Detections.concatenate(one) for one in parts], BANNER, 300, Tiling.match))


@pytest.mark.parametrize(("box", "confidence"), [(DOOR, 0.4), ((900, 200, 1120, 400), 0.8)], ids=["weak", "cut"])
def test_a_part_that_only_one_tile_adds_to_its_object_is_dropped(box, confidence):
    assert with_train(box, confidence) == 1


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"confidence": 0.5}, id="it is confident"),
        pytest.param({"box": (700, 200, 760, 280)}, id="it is too small for the whole frame"),
        pytest.param({"box": (600, 200, 800, 400), "seen_by": (1, 2)}, id="two tiles find it"),
        pytest.param({"seen_by": (0,)}, id="the whole frame finds it"),
        pytest.param({"box": (500, 30, 900, 610)}, id="it may be a neighbour"),
        pytest.param({"train_seen_by": (1, 2, 3)}, id="the whole frame misses the train"),
        pytest.param({"train_seen_by": (0, 2)}, id="only one tile finds the train"),
    ],
)
def test_a_box_on_a_large_object_stays_unless_all_speaks_against_it(changes):
    assert with_train(**{"box": DOOR, "confidence": 0.4} | changes) == 2


def test_a_piece_does_not_join_two_whole_objects():
    found = merged(boxes((85, 10, 175, 30)), boxes((85, 10, 100, 30)), boxes((85, 10, 110, 30), confidence=0.9))
    assert sorted(found.xyxy[:, 2]) == [110, 175]


@pytest.mark.slow
def test_one_large_object_in_a_photograph_gives_one_box(data):
    with edgekit.Detector(data / "models/yolov8n.onnx", device="cpu") as detector:
        for name, label in {"000000368038.jpg": "train", "000000423971.jpg": "toilet"}.items():
            photo = cv2.imread(str(data / "coco/val" / name))
            assert detector(cv2.resize(photo, None, fx=3, fy=3), classes=label, tile=True).labels == [label]


def test_one_blurred_box_does_not_swallow_two_sharp_ones():
    assert len(merged(boxes((11, 10, 35, 30)), boxes((10, 10, 30, 30), (16, 10, 36, 30)), boxes())) == 2


def test_classes_stay_apart():
    assert len(merged(boxes(), boxes((85, 10, 95, 30)), boxes((85, 10, 95, 30), class_id=1))) == 2


def test_the_limit_counts_objects_and_a_cut_is_reported():
    twice, other = boxes((85, 10, 95, 30), confidence=0.5), boxes((5, 5, 9, 9))
    assert not merged(other, twice, twice, max_det=2).truncated
    assert_same(merged(other, twice, twice, max_det=1), boxes((5, 5, 9, 9), truncated=True))
    assert merged(boxes(), boxes(truncated=True), boxes()).truncated


@given(st.integers(0, 2**32 - 1))
def test_perfect_tiles_give_each_object_once_and_whole(seed):
    """Objects of up to two tiles, on a lattice so that none overlap. The whole frame sees none of them."""
    rng = np.random.default_rng(seed)
    pitch = rng.integers(12, 200)
    corners = np.array(list(itertools.product(range(0, 600 - pitch, pitch), repeat=2)))
    truth = np.hstack([corners, corners + rng.integers(pitch // 3, pitch - 1, corners.shape)])
    whole, *tiles = regions(600, 600, 100, RECIPE)
    views = [truth.clip((x, y) * 2, (x + width, y + height) * 2) for x, y, width, height in tiles]
    parts = [boxes(*view[(view[:, 2:] - view[:, :2]).min(axis=1) > 0]) for view in views]
    found = merge_tiles([boxes(), *parts], [whole, *tiles], 5000, Tiling.match)
    assert sorted(found.xyxy.tolist()) == sorted(truth.tolist())
