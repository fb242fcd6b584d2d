import threading

import numpy as np
import pytest

from edgekit.errors import InputError
from edgekit.media.images import load_ahead
from edgekit.video.video_file import Video
from tests.support.videos import write_video


@pytest.fixture
def ramp(tmp_path):
    return write_video(tmp_path / "ramp.avi", [np.full((48, 64, 3), 8 * n, np.uint8) for n in range(30)])


def numbers(frames):
    return [round(frame.mean() / 8) for frame in frames]


def test_every_frame_comes_once_and_in_order(ramp, monkeypatch):
    monkeypatch.chdir(ramp.parent)
    with Video(ramp.rename("cam1:00 é.AVI")) as video:
        assert (video.fps, video.frame_count) == (10, 30)
        assert numbers(video) == list(range(30))


@pytest.mark.parametrize("pixels", [1, 2 * 48 * 64])
def test_limiting_memory_loses_no_frame(ramp, monkeypatch, pixels):
    monkeypatch.setattr("edgekit.video.video_file._THREADED_PIXELS", pixels)
    with Video(ramp) as video:
        video.limit_memory()
        assert numbers(video) == list(range(30))


def test_tags_that_are_not_utf_8_do_not_stop_a_file(tmp_path):
    path = write_video(tmp_path / "tagged.avi", [np.zeros((48, 64, 3), np.uint8)] * 3)
    assert b"Lavf" in path.read_bytes()  # the encoder's name
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    with Video(path) as video:
        assert len(list(video)) == 3


def test_chosen_frames_are_exact(ramp):
    with Video(ramp) as video:
        assert numbers(video.frames_at([17, 3, 29, 99])) == [3, 17, 29]


def test_a_real_video_is_read_to_its_end(data):
    with Video(next((data / "video").glob("*.mp4"))) as video:
        assert len(list(video.frames_at([1393, 1394]))) == 1


def test_a_cut_off_video_gives_its_frames_and_then_says_so(ramp):
    ramp.write_bytes(ramp.read_bytes()[: ramp.stat().st_size * 2 // 3])
    frames = []
    with Video(ramp) as video, pytest.raises(InputError, match="of the 30 frames"):
        frames.extend(video)
    assert numbers(frames[:5]) == list(range(5))


@pytest.mark.parametrize("content", [None, b"", b"not a video" * 50])
def test_what_is_not_a_video_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp4"):
        Video(tmp_path / "a.mp4")


def test_reading_ahead_is_bounded_and_leaves_no_thread():
    threads, loaded = threading.active_count(), []
    ahead = load_ahead(loaded.append, range(1000), workers=2)
    assert [next(ahead)[0] for _ in range(3)] == [0, 1, 2]
    ahead.close()
    assert len(loaded) <= 6
    assert threading.active_count() <= threads
