"""The network sees what a player shows."""

import itertools
import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest

from edgekit.compiler.calibration import load_calibration
from edgekit.video.bitstream import read_orientation
from edgekit.video.video_file import Video
from tests.support.cli import run_cli
from tests.support.toys import picture
from tests.video.rig import until, watching, write_clip

STORED = picture(96, 64, red=(8, 8, 40, 24), blue=(56, 32, 72, 56))
ONE = 1 << 16
# By the entries a, b, c and d of an MP4 track's matrix.
SHOWN = {
    (1, 0, 0, 1): STORED,
    (-1, 0, 0, 1): STORED[:, ::-1],
    (1, 0, 0, -1): STORED[::-1],
    (-1, 0, 0, -1): np.rot90(STORED, 2),
    (0, 1, -1, 0): np.rot90(STORED, -1),
    (0, -1, 1, 0): np.rot90(STORED),
    (0, 1, 1, 0): STORED.swapaxes(0, 1),
    (0, -1, -1, 0): np.rot90(STORED.swapaxes(0, 1), 2),
}


def assert_shows(frame, expected):
    assert frame.shape == expected.shape
    assert ((frame > 127) != (expected > 127)).mean() < 0.01


def with_matrix(path, a, b, c, d):
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a * ONE, b * ONE, 0, c * ONE, d * ONE)
    path.write_bytes(content)
    return path


def orientation_message(mirrored, flipped, turns, header=b"\6"):
    """As H.264 defines it: after the two flips comes an anticlockwise turn. It lasts for the whole sequence."""
    bits = f"0{mirrored:d}{flipped:d}{turns << 14:016b}" + "010" + "0" + "1"
    return header + b"\x2f\3" + int(bits, 2).to_bytes(3, "big") + b"\x80"


def with_message(path, *orientation):
    key_frame = b"\0\0\1\x65"
    path.write_bytes(path.read_bytes().replace(key_frame, b"\0\0\1" + orientation_message(*orientation) + key_frame))
    return path


def test_all_eight_orientations_of_a_container(detector, tmp_path, decoder):
    clips = {matrix: with_matrix(write_clip(tmp_path / f"{matrix}.mp4", [STORED]), *matrix) for matrix in SHOWN}
    events = list(detector.watch(clips, decoder=decoder))
    assert len(events) == 8
    for event in events:
        assert_shows(event.frame, SHOWN[event.camera])


@pytest.mark.parametrize("live", [False, True], ids=["file", "camera"])
def test_an_orientation_in_the_bitstream_holds_for_every_frame(detector, tmp_path, decoder, request, live):
    for mirrored, turns in [(True, 1), (False, 3)]:
        clip = with_message(write_clip(tmp_path / f"turn{turns}.h264", [STORED] * 20), mirrored, False, turns)
        source = request.getfixturevalue("server").camera(clip) if live else clip
        with watching(detector, source, decoder=decoder, timeout=60) as events:
            for event in until(events, lambda event: event.number >= 12):
                assert_shows(event.frame, np.rot90(STORED[:, ::-1] if mirrored else STORED, turns))


@pytest.mark.parametrize(
    ("mirrored", "flipped", "turns"), list(itertools.product([False, True], [False, True], range(4)))
)
def test_both_decoders_read_every_orientation_message_alike(tmp_path, mirrored, flipped, turns):
    clip = with_message(write_clip(tmp_path / "a.h264", [STORED] * 2), mirrored, flipped, turns)
    with Video(clip) as video:
        assert_shows(next(video.frames_at([1])), np.rot90(STORED[:: 1 - 2 * flipped, :: 1 - 2 * mirrored], turns))
    with Video(clip) as video:
        expected = next(video.decoded()).geometry[1:]
    assert read_orientation(clip.read_bytes(), hevc=False, delimited=True) == expected
    unit = orientation_message(mirrored, flipped, turns, b"\x4e\1")
    assert read_orientation(struct.pack(">I", len(unit)) + unit, hevc=True, delimited=False) == expected


def test_pixels_are_made_square_whoever_states_their_aspect(detector, tmp_path, decoder):
    def clip(name, aspect):
        return write_clip(tmp_path / name, [STORED] * 20, aspect=aspect)

    wide, tall = cv2.resize(STORED, (192, 64)), cv2.resize(STORED, (96, 96))
    expected = {clip(f"wide.{suffix}", Fraction(2)): wide for suffix in ("mp4", "ts", "h264", "mkv")}
    expected[clip("tall.ts", Fraction(2, 3))] = tall
    expected[with_matrix(clip("rotated.mp4", Fraction(2)), 0, 1, -1, 0)] = np.rot90(wide, -1)
    overruled = clip("overruled.mp4", Fraction(3))
    box = b"pasp" + struct.pack(">II", 3, 1)
    overruled.write_bytes(overruled.read_bytes().replace(box, b"pasp" + struct.pack(">II", 2, 1)))
    expected[overruled] = wide
    events = list(detector.watch({path: path for path in expected}, decoder=decoder))
    assert len(events) == 20 * len(expected)
    for event in events:
        assert_shows(event.frame, expected[event.camera])


def test_a_cameras_pixel_aspect_changes_with_its_size(detector, server, tmp_path, decoder):
    url = server.camera(write_clip(tmp_path / "narrow.h264", [STORED] * 10, aspect=Fraction(2)))
    with watching(detector, url, decoder=decoder, timeout=60) as events:
        event = next(events)
        assert_shows(event.frame, cv2.resize(STORED, (192, 64)))
        np.testing.assert_allclose(event.detections.xyxy[0], (16, 8, 80, 24), atol=2)
        server.change(url, server.clip((128, 96)))
        assert until(events, lambda event: event.frame.shape[0] == 96)[-1].frame.shape == (96, 128, 3)


def test_saving_and_calibration_take_the_shown_picture(toy, tmp_path):
    clip = with_matrix(write_clip(tmp_path / "a.mp4", [STORED] * 3, aspect=Fraction(2)), -1, 0, 0, 1)
    shown = cv2.resize(STORED, (192, 64))[:, ::-1]
    assert_shows(load_calibration(clip, ["image"])[0][0], shown)
    assert run_cli("detect", toy.path, clip, "--save", tmp_path / "out", "--conf", 0.99, "--device=cpu").code == 0
    with Video(tmp_path / "out/a.mp4") as saved:
        assert_shows(next(iter(saved)), shown)


def test_an_absurd_pixel_aspect_is_refused(detector, tmp_path):
    (event,) = detector.watch(write_clip(tmp_path / "a.h264", [picture(1024, 64)], aspect=Fraction(50)))
    assert "pixel aspect of 50" in event.outage
