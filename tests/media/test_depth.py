"""Frames of more than 8 bits are scaled as the bundle says, or refused. They never go blind."""

import json
from functools import partial

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import edgekit
from edgekit import sample
from edgekit.bundle import Scaling
from edgekit.compiler.calibration import load_calibration
from edgekit.errors import InputError
from edgekit.media.images import image_size, read_image
from edgekit.video.video_file import Video
from tests.support.cli import run_cli

BYTES = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
COUNTS = 7000 + 4 * BYTES.astype(np.uint16)
SCALING = Scaling(7000, 8020)
HOT = COUNTS.copy()
HOT[0, :3] = 65535


def write_counts(path, frames, pixel_format="gray16le"):
    """Lossless, with these very values."""
    with av.open(str(path), "w") as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream("ffv1", 10, width=width, height=height, pix_fmt=pixel_format)
        for counts in frames:
            frame = av.VideoFrame(width, height, pixel_format)
            for plane in frame.planes:
                plane.update(np.pad(counts, [(0, 0), (0, plane.line_size // 2 - width)]).tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def first_frame(path, scaling=None):
    with Video(path, scaling) as video:
        return next(iter(video))


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("counts", "offset"), [(COUNTS, 0), (HOT, 0), (COUNTS, 22_000)], ids=["14", "hot", "kelvin"])
def test_an_image_is_scaled_or_refused(tmp_path, suffix, channels, counts, offset):
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), np.dstack([counts + offset] * channels))
    assert np.array_equal(read_image(path, Scaling(7000 + offset, 8020 + offset))[1:], np.dstack([BYTES[1:]] * 3))
    with pytest.raises(InputError, match=rf"a\.{suffix} .* thermal="):
        read_image(path)


def test_a_pgm_of_14_bits_keeps_its_counts(tmp_path):
    (path := tmp_path / "a.pgm").write_bytes(b"P5 64 48 16383\n" + COUNTS.astype(">u2").tobytes())
    assert np.array_equal(read_image(path, SCALING)[..., 0], BYTES)


@pytest.mark.parametrize("kind", [np.float32, np.int16])
def test_a_tiff_of_temperatures_is_scaled_by_its_percentiles(tmp_path, kind):
    cv2.imwrite(str(path := tmp_path / "a.tif"), BYTES.astype(kind) - 40)
    assert np.array_equal(read_image(path, Scaling(0, 100, percentiles=True))[..., 0], BYTES)
    for scaling in (None, SCALING):
        with pytest.raises(InputError, match=r"from -40 to 215.*thermal="):
            read_image(path, scaling)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_ordinary_16_bit_picture_needs_no_option(tmp_path, channels):
    wide, dark = BYTES.astype(np.uint16), BYTES.astype(np.uint16) // 16
    for counts, expected in [(wide * 256 + wide[::-1], BYTES), (dark * 257, dark), (dark * 256, dark), (dark * 0, 0)]:
        cv2.imwrite(str(path := tmp_path / "a.png"), np.dstack([counts] * channels))
        assert (read_image(path)[..., 0] == expected).all()


def test_a_foggy_or_dark_photograph_is_told_from_a_sensors_counts(tmp_path):
    colours = np.dstack([BYTES, BYTES[::-1], BYTES[:, ::-1]]).astype(np.uint16)
    night = colours * 41
    night[:3, :4] = 60_000
    for counts in (35_000 + colours * 41, night):
        cv2.imwrite(str(path := tmp_path / "a.png"), counts)
        assert np.array_equal(read_image(path), counts >> 8)
    narrow = colours * 63
    narrow[0, 0] = 65535
    for counts in (narrow, 29_000 + colours * 9, night[..., [0, 0, 0]]):
        cv2.imwrite(str(path), counts)
        with pytest.raises(InputError, match="thermal="):
            read_image(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_is_rotated_like_8_bit_colour(tmp_path, orientation):
    colours = np.dstack([BYTES, BYTES[::-1], 255 - BYTES])
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(colours[..., ::-1]).save(narrow := tmp_path / "narrow.png", exif=exif)
    content, wide = narrow.read_bytes(), cv2.imencode(".png", colours.astype(np.uint16) * 257)[1].tobytes()
    start = content.index(b"eXIf") - 4
    chunk = content[start : start + 12 + int.from_bytes(content[start : start + 4], "big")]
    (path := tmp_path / "wide.png").write_bytes(wide[:33] + chunk + wide[33:])
    assert np.array_equal(read_image(path), read_image(narrow))
    assert image_size(path) == image_size(narrow)


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray14le", "gbrp14le", "gbrp16le"])
def test_a_video_is_scaled_or_refused(tmp_path, pixel_format):
    path = write_counts(tmp_path / "a.mkv", [COUNTS], pixel_format)
    assert np.array_equal(first_frame(path, SCALING), np.dstack([BYTES] * 3))
    with pytest.raises(InputError, match=r"a\.mkv .* thermal="):
        first_frame(path)


def test_an_ordinary_deep_video_needs_no_option(tmp_path):
    path = write_counts(tmp_path / "a.mkv", [BYTES.astype(np.uint16) * 4 + 1], "gray10le")
    assert np.array_equal(first_frame(path)[..., 0], BYTES)
    path = write_counts(tmp_path / "b.mkv", [np.full((48, 64), 513, np.uint16)], "yuv444p10le")
    assert abs(first_frame(path, SCALING).mean() - 130) < 2


def test_calibration_refuses_flat_frames_and_does_not_leave_them_out(tmp_path):
    cv2.imwrite(str(tmp_path / "good.png"), BYTES)
    cv2.imwrite(str(tmp_path / "raw.png"), COUNTS)
    video = write_counts(tmp_path / "a.mkv", [COUNTS])
    for source in (tmp_path, video):
        with pytest.raises(InputError, match="thermal="):
            load_calibration(source, ["image"])
    assert np.array_equal(load_calibration(video, ["image"], scaling=SCALING)[0][0][..., 0], BYTES)


def test_a_detector_sees_the_same_in_counts_as_in_bytes(tmp_path):
    scene = sample.scene(0)
    counts = 7000 + 4 * scene.image.astype(np.uint16)
    for folder, frame in (("raw", counts), ("plain", scene.image)):
        (tmp_path / folder).mkdir()
        cv2.imwrite(str(tmp_path / folder / "a.tif"), frame)
    options = {"calib": tmp_path / "raw", "thermal": "7000:8020", "frame": "640x360", "build": False}
    bundle = edgekit.convert(sample.MODEL, tmp_path / "a.edgekit", "fp32", **options).path
    with edgekit.Detector(bundle, device="cpu") as detector:
        expected = detector(scene.image)
        assert len(expected)
        for frame in (counts, tmp_path / "raw/a.tif"):
            np.testing.assert_array_equal(detector(frame).xyxy, expected.xyxy)
        (event,) = detector.watch(write_counts(tmp_path / "a.mkv", [counts[..., 1]], "gray14le"))
        np.testing.assert_array_equal(event.frame[..., 0], scene.image[..., 1])
    height, width = counts.shape[:2]
    boxes = np.hstack([(scene.xyxy[:, :2] + scene.xyxy[:, 2:]) / 2, scene.xyxy[:, 2:] - scene.xyxy[:, :2]])
    rows = np.column_stack([scene.class_id, boxes / [width, height, width, height]])
    (tmp_path / "labels").mkdir()
    np.savetxt(tmp_path / "labels/a.txt", rows, "%g")
    run = partial(run_cli, "eval", bundle, "--yolo", tmp_path / "labels", "--device=cpu", "--json", "--images")
    assert json.loads(run(tmp_path / "raw").out)["map50"] == json.loads(run(tmp_path / "plain").out)["map50"] > 0.5
    found = json.loads(run_cli("detect", bundle, tmp_path / "raw", "--device=cpu", "--json").out)
    assert len(found["detections"]) == len(expected)
