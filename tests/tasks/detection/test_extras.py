"""The NumPy path against plain references, and what can be done with its results."""

import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgekit
from edgekit.errors import InputError
from edgekit.runtime.tiling import Tiling
from edgekit.tasks.detection.decode import decode_with_cells, extra_channels
from edgekit.tasks.detection.masks import Masks
from edgekit.tasks.detection.nms import bounds, rotated_corners, rotated_iou
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.detection.tile_merging import merge_tiles
from edgekit.tasks.task import CallOptions
from tests.support.shapes import HEIGHT, WIDTH, assert_same_shapes, first_image, polygon_iou, random_extras

seeds = st.integers(0, 2**32)
SHAPES = ["masks", "keypoints", "angle"]
TILES = [(0, 0, 200, 100), (0, 0, 120, 100), (80, 0, 120, 100)]


def found_by(kind, size=(200, 90)):
    spec, outputs = random_extras(np.random.default_rng(0), kind)
    return postprocess(first_image(outputs), spec, CallOptions(), size)


def one(xyxy, confidence=0.9, **shapes):
    return edgekit.Detections(np.float32([xyxy]), np.float32([confidence]), np.zeros(1, np.int64), ("a",), **shapes)


def slanted(x, y, length, width, degrees, confidence=0.9):
    corners = rotated_corners(
        np.float32([[-length, -width, length, width]]) / 2, np.zeros((1, 2)), np.radians([degrees])
    )
    corners = np.float32(corners + np.array((x, y)))
    return one(bounds(corners)[0], confidence, xyxyxyxy=corners)


@given(seeds, st.sampled_from(["any", "whole numbers", "nearly equal", "slivers", "sheared"]))
def test_rotated_iou_equals_a_polygon_librarys(seed, case):
    """Whole numbers and right angles give shared edges and corners, equal boxes, and boxes with no area."""
    pytest.importorskip("shapely")
    rng, count = np.random.default_rng(seed), 60
    start, size = rng.uniform(0, 4, (2, count, 2)), rng.uniform(0.5, 6, (2, count, 2))
    angle = rng.uniform(-4, 4, (2, count))
    if case == "whole numbers":
        start, size, angle = start // 2, size // 2, angle.round() * np.pi / 4 * (seed % 2)
    elif case == "nearly equal":
        start, size, angle = (part[:1] + 1e-5 * part for part in (start, size, angle))
    elif case == "slivers":
        size *= (30, 0.02)
    boxes = np.concatenate([start, start + size], axis=2)
    corners = [rotated_corners(xyxy, xyxy[:, :2], at) for xyxy, at in zip(boxes, angle, strict=True)]
    first, second = np.float32(corners) * np.float32((1, 2.5) if case == "sheared" else 1)
    np.testing.assert_allclose(rotated_iou(first, second), polygon_iou(first, second), atol=1e-4)


@given(seeds, st.sampled_from([1, 3]), st.sampled_from(["letterbox", "letterbox-top-left", "stretch"]))
def test_a_mask_is_the_whole_map_enlarged_and_then_cut_to_its_box(seed, scale, fit):
    spec, outputs = random_extras(np.random.default_rng(seed), "masks", reach=4, bias=-3)
    spec, outputs = spec.with_recipes((replace(spec.recipes[0], fit=fit),)), first_image(outputs)
    width, height, options = WIDTH * scale, 48 * scale, CallOptions(suppress=False)
    found = postprocess(outputs, spec, options, (width, height))
    candidates, cells = decode_with_cells(outputs, spec.head, options)
    weights = extra_channels(outputs, spec.head, cells[np.argsort(-candidates.confidence, kind="stable")])
    _, top, _, rows = spec.recipes[0].place(width, height)
    assert (found.mask.shape, found.mask.dtype) == ((len(found), height, width), bool)
    for mask, logits, box in zip(found.mask, np.tensordot(weights, outputs["prototypes"], 1), found.xyxy, strict=True):
        whole = cv2.resize(logits, (width, HEIGHT * height // rows))[top * scale :][:height]
        x, y = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5
        inside, clear = (x > box[0]) & (x < box[2]) & (y > box[1]) & (y < box[3]), np.abs(whole) > 1e-3
        clear &= (np.abs(x - box[0]) * np.abs(x - box[2]) * np.abs(y - box[1]) * np.abs(y - box[3])) > 0
        np.testing.assert_array_equal(mask[clear], ((whole > 0) & inside)[clear])


@given(seeds)
def test_masks_survive_the_compact_form_and_run_lengths(seed):
    rng = np.random.default_rng(seed)
    masks = rng.random((5, *rng.integers(1, 7, 2))) < np.reshape([0, 0.1, 0.5, 0.9, 1], (5, 1, 1))
    compact = Masks.of(masks)
    np.testing.assert_array_equal(compact.array, masks)
    for row, mask in enumerate(masks):
        counts = compact.run_lengths(row)["counts"]
        assert 0 not in counts[1:]
        np.testing.assert_array_equal(np.repeat(np.arange(len(counts)) % 2, counts), mask.T.ravel())


@pytest.mark.parametrize("kind", SHAPES)
def test_selecting_joining_and_pickling_keep_each_rows_shape(kind):
    found = found_by(kind)
    parts = found[:3], found[found.confidence > 2], found[3], found[np.arange(4, len(found))]
    assert_same_shapes(pickle.loads(pickle.dumps(edgekit.Detections.concatenate(parts))), found)
    with pytest.raises(InputError, match="Only some"):
        edgekit.Detections.concatenate([found, one((0, 0, 1, 1))])


def test_shifting_moves_every_shape():
    masks, poses, boxes = map(found_by, SHAPES)
    np.testing.assert_array_equal(masks.shifted(7, 3).mask, np.pad(masks.mask, ((0, 0), (3, 0), (7, 0))))
    np.testing.assert_array_equal(masks.shifted(-7, -3).mask, masks.mask[:, 3:, 7:])
    np.testing.assert_allclose(poses.shifted(7, 3).keypoints, poses.keypoints + np.array((7, 3, 0)), atol=1e-4)
    np.testing.assert_allclose(boxes.shifted(7, 3).xyxyxyxy, boxes.xyxyxyxy + np.array((7, 3)), atol=1e-4)


def test_masks_take_little_memory_until_they_are_read():
    found = found_by("masks", (3840, 2160))
    found = edgekit.Detections.concatenate([found[::2], found.shifted(8, 8)])
    assert len(found) > 20
    assert len(pickle.dumps(found)) < 100_000


def test_pieces_from_tiles_are_joined():
    masks = np.zeros((2, 1, 100, 120), bool)
    masks[0, :, 40:60, 20:], masks[1, :, 40:60, :100] = True, True
    points = np.float32([[[[30, 50, 0.9], [120, 50, 0.1]]], [[[0, 50, 0.2], [90, 50, 0.8]]]])
    left = one((20, 40, 120, 60), compact_mask=Masks.of(masks[0]), keypoints=points[0])
    right = one((0, 40, 100, 60), 0.8, compact_mask=Masks.of(masks[1]), keypoints=points[1]).shifted(80, 0)
    whole = merge_tiles([left[:0], left, right], TILES, 300, Tiling.match)
    assert whole.mask.shape == (1, 100, 200)
    assert whole.mask.sum() == whole.mask[0, 40:60, 20:180].sum() == 20 * 160
    np.testing.assert_allclose(whole.keypoints, [[[30, 50, 0.9], [170, 50, 0.8]]])
    left, right = slanted(70, 50, 100, 20, 0), slanted(130, 50, 100, 20, 0)
    (corners,) = merge_tiles([left[:0], left, right], TILES, 300, Tiling.match).xyxyxyxy
    assert rotated_iou(corners, slanted(100, 50, 160, 20, 0).xyxyxyxy[0]) > 0.999


@pytest.mark.parametrize(("bottom", "count"), [(90, 1), (50, 2)])
def test_a_piece_inside_a_box_is_a_part_only_if_it_lies_on_the_mask(bottom, count):
    masks = np.zeros((2, 1, 100, 200), bool)
    masks[0, :, 5:bottom, 10:190], masks[1, :, 60:90, 70:120] = True, True
    large = one((10, 5, 190, 95), 0.9, compact_mask=Masks.of(masks[0]))
    piece = one((70, 60, 120, 90), 0.8, compact_mask=Masks.of(masks[1]))
    assert len(merge_tiles([large, piece, large], TILES, 300, Tiling.match)) == count


@pytest.mark.parametrize(("y", "count"), [(50, 1), (20, 2)])
def test_a_piece_inside_a_slanted_boxs_bounds_is_a_part_only_if_it_lies_on_the_box(y, count):
    large, piece = slanted(110, 50, 100, 30, 45), slanted(115, y, 10, 6, 0)
    piece.confidence /= 2
    assert len(merge_tiles([large, piece, large], TILES, 300, Tiling.match)) == count


def test_slanted_neighbours_in_two_tiles_stay_two_objects():
    first, second = slanted(98, 52, 36, 4, 45), slanted(102, 48, 36, 4, 45)
    assert len(merge_tiles([first[:0], first, second], TILES, 300, Tiling.match)) == 2
    assert len(merge_tiles([first[:0], first, first], TILES, 300, Tiling.match)) == 1


def test_each_shape_is_drawn():
    frame, mask = np.zeros((100, 200, 3), np.uint8), np.zeros((1, 100, 200), bool)
    mask[0, 50:60, 50:60] = True
    plain = edgekit.draw(frame, one((20, 30, 180, 90)))
    tinted = edgekit.draw(frame, one((20, 30, 180, 90), compact_mask=Masks.of(mask)))
    np.testing.assert_array_equal((tinted != plain).any(axis=2), mask[0])
    points = np.zeros((1, 17, 3), np.float32)
    points[0, 5:8] = (60, 50, 1), (140, 50, 1), (60, 80, 0.1)
    posed = edgekit.draw(frame, one((20, 30, 180, 90), keypoints=points)).any(axis=2)
    assert (posed[50, 60], posed[50, 100], posed[80, 60], posed[65, 60]) == (True, True, False, False)
    diamond = edgekit.draw(frame, slanted(100, 60, 40, 40, 45)).any(axis=2)
    assert (diamond[74, 114], diamond[88, 128]) == (True, False)
    with pytest.raises(InputError, match="for a 200x100 frame"):
        edgekit.draw(frame[:50], one((0, 0, 9, 9), compact_mask=Masks.of(mask)))
    assert not frame.any()


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("rows", [slice(None), slice(0)])
def test_to_supervision_and_back(kind, rows):
    pytest.importorskip("supervision")
    from edgekit.scene import from_supervision, to_supervision

    found = found_by(kind)[rows]
    assert_same_shapes(from_supervision(to_supervision(found)[::-1], found.names), found[::-1])


def test_masks_that_were_read_are_still_pickled_compact():
    pixels = np.zeros((1, 1080, 1920), bool)
    pixels[0, 10:20, 30:50] = True
    masks = Masks.of(pixels)
    assert masks.array.sum() == 200
    stored = pickle.dumps(masks)
    assert len(stored) < 2000
    np.testing.assert_array_equal(pickle.loads(stored).array, pixels)
