import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgekit import Detector
from edgekit.compiler.calibration import load_calibration
from edgekit.errors import InputError
from edgekit.media.images import find_images, image_size, read_image
from edgekit.progress import silent
from tests.support.toys import picture, toy_bundle

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RGB = Image.fromarray(NOISE[..., ::-1])


def test_odd_files_match_an_independent_decoder(data):
    paths = find_images(data / "odd")
    assert len(paths) == 24
    for path in paths:
        if path.name.startswith("16bit."):  # its counts are below 500
            with pytest.raises(InputError, match="thermal="):
                read_image(path)
            continue
        ours = read_image(path)
        assert ours.dtype == np.uint8
        assert image_size(path) == ours.shape[1::-1]
        with Image.open(path) as opened:
            assert (read_image(opened) == ours).all(), path
        if (theirs := cv2.imread(str(path))) is not None:  # OpenCV reads GIF from 4.11
            assert np.abs(ours.astype(int) - theirs).max() <= 2, path


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    RGB.save(path := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    upright = np.rot90(NOISE, turns)
    assert np.array_equal(read_image(path), upright)
    assert image_size(path) == upright.shape[1::-1]


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_equals_its_8_bit_form(tmp_path, suffix):
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), NOISE[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(read_image(path), NOISE[..., :1].repeat(3, axis=2))


def test_float_pixels_are_refused():
    with pytest.raises(InputError, match="no known range"):
        read_image(Image.new("F", (4, 4)))


def test_reading_leaves_a_pil_image_as_it_was():
    image = RGB.copy()
    image.getexif()[0x0112] = 6
    read_image(image)[:] = 0
    assert image.tobytes() == RGB.tobytes()


@given(st.sampled_from(["JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF"]), st.floats(0, 0.9))
def test_a_cut_off_file_is_refused(tmp_path, form, share):
    RGB.save(whole := io.BytesIO(), form)
    (path := tmp_path / "cut.jpg").write_bytes(whole.getvalue()[: int(whole.tell() * share)])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path, side):
    RGB.save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (path := tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(InputError, match="limit of 80,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize("name", ["missing.jpg", "."])
def test_a_path_that_is_no_file_is_named(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read"):
        read_image(tmp_path / name)


def test_a_folder_gives_only_its_images_in_natural_order(tmp_path):
    wanted = ["f2.JPG", "f10.png", "Straße/图.Jpeg"]
    for name in [*wanted, ".DS_Store", "._f2.JPG", "f2.txt", "__MACOSX/f2.jpg", ".cache/a.jpg", "x.jpg/notes.md"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "Straße" / "up").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in (wanted[2], *wanted[:2])]


def test_one_picture_gives_one_answer_however_it_is_passed(tmp_path):
    frame = picture(96, 64, red=(10, 20, 50, 60))
    (folder := tmp_path / "Bilder ü").mkdir()
    (pil := Image.fromarray(frame[..., ::-1])).save(path := folder / "红.PNG")
    with Detector(toy_bundle(tmp_path / "toy"), device="cpu") as detector:
        answers = [detector(one) for one in (frame, pil, pil.convert("P"), pil.convert("CMYK"), path, str(path))]
        answers += [detector(one, color="rgb") for one in (frame[..., ::-1].copy(), pil, path)]
    assert [(found.labels, found.xyxy.tolist()) for found in answers] == [(["red"], [[10, 20, 50, 60]])] * 9
    assert np.array_equal(load_calibration(folder, ["image"], silent)[0][0], frame)
