import cv2
import numpy as np
import pytest

from edgekit.errors import InputError
from edgekit.evaluation.targets import count, pair_masks, score_targets


def mask(*squares):
    pixels = np.zeros((50, 40), bool)
    for x, y, side in squares:
        pixels[y : y + side, x : x + side] = True
    return pixels


def test_the_four_figures_are_those_worked_out_by_hand():
    scores = score_targets(
        [
            count(mask((5, 5, 4), (20, 20, 2)), mask((7, 5, 4), (23, 20, 2))),  # 2 pixels off is found, 3 is not
            count(mask((9, 9, 3)), mask((9, 9, 3))),
            count(mask(), mask((1, 1, 1))),
            count(mask(), mask()),
        ]
    )
    assert (scores.iou, scores.niou) == pytest.approx(((8 + 9) / (32 + 9 + 1), (8 / 32 + 1 + 0) / 3))
    assert (scores.pd, scores.fa) == pytest.approx(((1 / 2 + 1) / 2, (4 + 1) / 2000 / 4))
    assert (scores.images, scores.targets, scores.detected) == (4, 3, 2)


def test_one_part_finds_only_one_target():
    assert count(mask((5, 5, 1), (7, 5, 1)), mask((6, 5, 1))).detected == 1


def test_masks_are_paired_by_name_and_must_have_their_images_shape(tmp_path, caplog):
    (tmp_path / "masks").mkdir()
    cv2.imwrite(str(tmp_path / "a.jpg"), np.zeros((20, 30), np.uint8))
    with pytest.raises(InputError, match="has no mask"):
        pair_masks(tmp_path, tmp_path / "masks")
    cv2.imwrite(str(tmp_path / "masks/a.png"), np.zeros((40, 60), np.uint8))
    pairs = pair_masks(tmp_path, tmp_path / "masks")
    assert (pairs, "resized" in caplog.text) == ([(tmp_path / "a.jpg", tmp_path / "masks/a.png")], True)
    cv2.imwrite(str(tmp_path / "masks/a.png"), np.zeros((30, 20), np.uint8))
    with pytest.raises(InputError, match="30x20, and its mask 20x30"):
        pair_masks(tmp_path, tmp_path / "masks")
