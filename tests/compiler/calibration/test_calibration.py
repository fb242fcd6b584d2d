import shutil
import tempfile

import cv2
import numpy as np
import pytest

from edgekit.compiler.calibration import frame_loading, load_calibration
from edgekit.errors import InputError
from edgekit.sample import scene


def write(folder, images, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        cv2.imwrite(str(folder / f"{index}{suffix}"), image)
    return folder


def scenes(count):
    return [scene(seed, 160, 96).image for seed in range(count)]


def film(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def test_every_good_image_is_used_once(tmp_path):
    images = scenes(37)
    calibration = load_calibration(write(tmp_path, images), ["x"])
    assert sorted(one.tobytes() for (one,) in calibration) == sorted(image.tobytes() for image in images)
    assert calibration.notes == []


def test_bad_files_are_left_out_named_and_counted(tmp_path):
    images = scenes(5)
    write(tmp_path, [*images, images[0], np.zeros_like(images[0]), np.full_like(images[0], 200)])
    (tmp_path / "cut.png").write_bytes((tmp_path / "1.png").read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("not a picture")
    calibration = load_calibration(tmp_path, ["x"])
    assert len(calibration) == 5
    assert calibration.notes == ["Calibration frames left out: 2 blank, 1 duplicate, 2 unreadable (cut.png, text.jpg)."]


def test_a_photograph_saved_again_is_a_duplicate(tmp_path, data):
    shutil.copyfile(min((data / "coco/calib").iterdir()), tmp_path / "first.jpg")
    cv2.imwrite(str(tmp_path / "again.jpg"), cv2.imread(str(tmp_path / "first.jpg")))
    assert load_calibration(tmp_path, ["x"]).stats.duplicates == 1


def test_a_small_object_makes_a_frame_neither_blank_nor_a_duplicate(tmp_path):
    skies = [np.full((480, 640, 3), 90, np.uint8) for _ in range(4)]
    for index, sky in enumerate(skies):
        sky[100:104, 100 * index : 100 * index + 4] = 200
    assert len(load_calibration(write(tmp_path, skies), ["x"])) == 4


def test_a_covered_lens_is_refused_despite_its_noise(tmp_path):
    noise = np.random.default_rng(0).integers(0, 6, (20, 480, 640, 3), np.uint8)
    with pytest.raises(InputError, match="no usable frame: 20 blank"):
        load_calibration(write(tmp_path, noise), ["x"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "holds no images"), ("absent", "does not exist"), ("notes.txt", "neither a folder"), ("cut.mp4", "cut off")],
)
def test_a_path_with_no_frames_is_refused(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("frames")
    (tmp_path / "cut.mp4").write_bytes(b"\0" * 64)
    with pytest.raises(InputError, match=message):
        load_calibration(tmp_path / name, ["x"])


def test_rare_views_are_picked_from_a_monotonous_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_loading, "MAX_SAMPLES", 6)
    usual, *rare = scenes(5)
    drifting = [np.roll(usual, step, axis=1) for step in range(20)]
    rare = [255 - image if index % 2 else image // (2 + index) for index, image in enumerate(rare)]
    calibration = load_calibration(write(tmp_path, [*drifting, *rare]), ["x"])
    assert {image.tobytes() for image in rare} < {image.tobytes() for (image,) in calibration}
    assert len(calibration) == 6


def test_a_long_video_is_examined_to_its_end_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_loading, "MAX_EXAMINED", 16)
    monkeypatch.setattr(tempfile, "tempdir", str(write(tmp_path / "spool", [])))
    views = scenes(5)
    calibration = load_calibration(film(tmp_path / "gate.avi", [view for view in views for _ in range(20)]), ["x"])
    assert (calibration.stats.found, len(calibration)) == (100, 5)
    assert calibration.stats.examined <= 16
    nearest = [np.argmin([cv2.absdiff(view, frame).mean() for view in views]) for (frame,) in calibration]
    assert sorted(nearest) == [0, 1, 2, 3, 4]
    assert not any((tmp_path / "spool").iterdir())


def test_the_images_of_two_inputs_are_paired_by_name(tmp_path):
    images = scenes(4)
    write(tmp_path / "rgb", images)
    write(tmp_path / "thermal", [255 - image for image in images[:3]], ".bmp")
    calibration = load_calibration(tmp_path, ["rgb", "thermal"])
    assert [bool((rgb == 255 - thermal).all()) for rgb, thermal in calibration] == [True] * 3
    assert calibration.notes == ["Calibration frames left out: 1 unpaired (rgb/3.png)."]
    with pytest.raises(InputError, match="subfolders rgb and depth"):
        load_calibration(tmp_path, ["rgb", "depth"])
