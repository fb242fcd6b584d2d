import itertools
import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgekit
from edgekit import sample
from edgekit.bundle import Recipe
from edgekit.errors import InputError
from edgekit.evaluation import Labels, score
from edgekit.runtime.tiling import Tiling, regions
from tests.support.backends import BACKENDS, detector_on
from tests.support.cli import run_cli
from tests.support.toys import locator, picture, toy_bundle
from tests.support.videos import write_video

RECIPE = Recipe("image", 640, 384)


@given(st.integers(1, 700), st.integers(1, 700), st.integers(100, 400), st.floats(0, 0.75))
def test_tiles_cover_the_frame_and_overlap_as_asked(width, height, side, overlap):
    whole, *tiles = regions(width, height, Tiling(side, overlap), RECIPE)
    assert whole == (0, 0, width, height)
    for axis, length in enumerate((width, height)):
        spans = sorted({(tile[axis], tile[axis] + tile[axis + 2]) for tile in tiles or [whole]})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert all(end - start >= side * overlap for (_, end), (start, _) in itertools.pairwise(spans))
        assert length % 2 or not np.any(np.array(spans) % 2)


@pytest.mark.parametrize(
    ("tile", "size"), [(True, (640, 384)), (500, (500, 500)), ((300, 200), (300, 200)), (np.int64(99), (100, 100))]
)
def test_tile_sizes(tile, size):
    assert {region[2:] for region in regions(1920, 1080, tile, RECIPE)[1:]} == {size}


def test_a_frame_that_fits_one_tile_is_run_once():
    assert regions(640, 300, True, RECIPE) == [(0, 0, 640, 300)]


@pytest.mark.parametrize("tile", [0, 1, -640, 0.5, "640", (640,), (640, 0), (640, 640, 3), (True, True)])
def test_unusable_sizes_are_refused(tile):
    with pytest.raises(InputError, match="tile size"):
        regions(1920, 1080, tile, RECIPE)


@pytest.mark.parametrize("options", [{"overlap": 1}, {"overlap": 20}, {"overlap": float("nan")}, {"match": -1}])
def test_unusable_shares_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Tiling(**options)


def test_too_many_tiles_are_refused():
    with pytest.raises(InputError, match="limit is 1024"):
        regions(32768, 32768, Tiling(16, 0.75), RECIPE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("color", ["bgr", "nv12"])
def test_objects_on_seams_are_found_once_in_the_frames_pixels(backend, color, tmp_path):
    truth = {"red": (40, 30, 200, 80), "green": (210, 90, 216, 96), "blue": (70, 100, 110, 110)}
    frame = picture(240, 112, **truth)
    if color == "nv12":
        planes = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
        frame = np.vstack([planes[:112], planes[112:].reshape(2, -1).T.reshape(-1, 240)])
    with detector_on(backend, toy_bundle(tmp_path / "toy.edgekit", locator(batch=4))) as detector:
        found = detector(frame, color, tile=True)
    assert found.labels == list(truth)
    np.testing.assert_allclose(found.xyxy, list(truth.values()), atol=2.5)  # one pixel of the whole-frame pass


def test_tiles_find_what_is_too_small_for_the_whole_frame(sample_bundle):
    scenes = [sample.scene(seed, 1280, 720, zoom=0.2) for seed in range(3)]
    truth = [Labels.of(scene.xyxy, scene.class_id) for scene in scenes]
    with edgekit.Detector(sample_bundle, device="cpu") as detector:
        whole, tiled = (detector([scene.image for scene in scenes], tile=tile) for tile in (None, True))
    assert score(truth, whole).map50 < 0.3
    assert score(truth, tiled).map50 > 0.9


@pytest.mark.parametrize(("name", "tile"), [("two.png", "auto"), ("two.png", "100"), ("two.avi", "96 X 64")])
def test_the_command_tiles_images_and_videos(tmp_path, name, tile):
    """This network draws one box around all the red that it sees, so only tiles can tell the two apart."""
    frame, source = picture(240, 64, red=(10, 16, 30, 40)) | picture(240, 64, red=(200, 16, 220, 40)), tmp_path / name
    if name.endswith(".png"):
        cv2.imwrite(str(source), frame)
    else:
        write_video(source, [frame])
    outcome = run_cli("detect", toy_bundle(tmp_path / "toy").path, source, "--tile", tile, "--json", "--device", "cpu")
    widths = [one["xyxy"][2] - one["xyxy"][0] for one in json.loads(outcome.out)["detections"]]
    assert sorted(widths) == pytest.approx([20, 20, 210], abs=3)


@pytest.mark.parametrize("tile", ["frames/", "0", "640x", "1.5"])
def test_the_command_refuses_other_tile_sizes(tile):
    outcome = run_cli("detect", "model.onnx", "frames", "--tile", tile)
    assert outcome.code
    assert "tile" in outcome.err
