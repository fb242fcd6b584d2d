"""A hole is reported in every container, and no healthy file is taken for damaged."""

import random
from contextlib import suppress
from fractions import Fraction
from itertools import combinations, product
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from edgekit.errors import InputError
from edgekit.video.video_file import Video
from tests.support.cli import run_cli
from tests.video.rig import numbered, write_clip

FRAMES = 60
TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8), (176, 144))
X265 = {"x265-params": "log-level=none:keyint=10:pools=none"}
# The file's name, its codec, and the codec's and the container's options. H.264 and H.265 have B-frames.
KINDS = {
    **{f"h264.{suffix}": ("libx264", {}, {}) for suffix in ("ts", "m2ts", "flv", "mp4", "mkv", "avi", "asf", "h264")},
    "fragmented.mp4": ("libx264", {}, {"movflags": "frag_keyframe+empty_moov"}),
    "live.mkv": ("libx264", {}, {"live": "1"}),
    "padded.ts": ("libx264", {}, {"muxrate": "1500000"}),
    "open-gop.ts": ("libx264", {"x264-params": "open-gop=1"}, {}),
    "h265.hevc": ("libx265", X265, {}),
    "h265.mp4": ("libx265", X265, {}),
    "vp8.webm": ("libvpx", {"cpu-used": "16"}, {}),
    "vp8.ogv": ("libvpx", {"cpu-used": "16"}, {}),
    "h264.mpg": ("libx264", {}, {}),
    "mpeg2.mpg": ("mpeg2video", {"bf": "2"}, {}),
    "mpeg2.mxf": ("mpeg2video", {}, {}),
}


def encode(path, gaps=(1,), left_out=0, time=0):
    """`gaps` are the intervals between frames, and the first `left_out` packets are not written."""
    codec, options, container_options = KINDS[path.name]
    choose = random.Random(0).choice
    with av.open(str(path), "w", container_options=container_options) as container:
        preset = {"preset": "veryfast"} if codec in ("libx264", "libx265") else {}
        stream = container.add_stream(codec, 25, {"g": "10", "threads": "1"} | preset | options)
        stream.codec_context.height, stream.codec_context.width = TEXTURE.shape[:2]
        packets = []
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(np.roll(TEXTURE, 3 * number, axis=1), "bgr24")
            frame.pts, frame.time_base, time = time, Fraction(1, 25), time + choose(gaps)
            packets += stream.encode(frame)
        container.mux([*packets, *stream.encode()][left_out:])
    return path


def count_frames(path):
    with Video(path) as video:
        return video.count_frames()


def with_hole(content, start, share, fill):
    start, size = int(start * len(content)), int(share * len(content))
    filling = {"zeros": bytes(size), "noise": random.Random(0).randbytes(size), "nothing": b""}[fill]
    return content[:start] + filling + content[start + size :]


@pytest.mark.parametrize("name", KINDS)
def test_a_hole_that_costs_frames_is_reported(tmp_path, name):
    path = encode(tmp_path / name)
    content = path.read_bytes()
    assert count_frames(path) == FRAMES
    holes = [*product((0.004, 0.3, 0.5, 0.7), ("zeros", "noise")), (0.5, "nothing")]
    if path.suffix in (".h264", ".hevc"):  # with no container, only the decoder can notice the others
        holes = [*product((0.3, 0.5, 0.7), ["zeros"]), (0.5, "noise")]
    for start, fill in holes:
        path.write_bytes(with_hole(content, start, 0.125, fill))
        try:
            count = count_frames(path)
        except InputError:
            continue
        assert count >= FRAMES, (start, fill)


@pytest.mark.parametrize("name", [name for name in KINDS if not name.endswith(".mxf")])
def test_pauses_and_a_start_between_key_frames_are_no_damage(tmp_path, name):
    assert count_frames(encode(tmp_path / name, gaps=(1, 1, 2, 9, 40))) == FRAMES
    assert FRAMES - 20 <= count_frames(encode(tmp_path / name, left_out=4)) <= FRAMES - 4


@pytest.mark.parametrize("name", ["h264.ts", "h264.m2ts", "h264.h264", "h265.hevc", "h264.mpg", "mpeg2.mpg"])
def test_streams_may_be_joined_padded_or_started_at_any_byte(tmp_path, name):
    content = (path := encode(tmp_path / name)).read_bytes()
    for changed, least in [(content * 2, 2 * FRAMES), (content + bytes(5000), FRAMES)]:
        path.write_bytes(changed)
        assert count_frames(path) == least
    for share in (0.13, 0.27, 0.5):
        path.write_bytes(content[int(share * len(content)) :])
        assert count_frames(path) >= 10


def test_recordings_that_were_joined_after_a_pause_are_no_damage(tmp_path):
    path = tmp_path / "h264.ts"
    path.write_bytes(b"".join(encode(path, gaps=(1, 1, 3), time=start).read_bytes() for start in (0, 1500, 9000)))
    assert count_frames(path) == 3 * FRAMES


def test_a_stream_written_to_a_pipe_is_whole(tmp_path):
    """An AVI then lists a made-up count, and a multipart stream ends with a boundary."""
    for name, layout in [("a.avi", "avi"), ("a.mjpg", "mpjpeg")]:
        path = tmp_path / name
        with path.open("wb") as file, av.open(SimpleNamespace(write=file.write), "w", layout) as container:
            stream = container.add_stream("mjpeg", 25, width=176, height=144, pix_fmt="yuvj420p")
            for _ in range(FRAMES):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(TEXTURE, "bgr24")))
        assert count_frames(path) == FRAMES
        path.write_bytes(with_hole(path.read_bytes(), 0.5, 0.1, "zeros"))
        with pytest.raises(InputError):
            count_frames(path)


def test_a_subtitle_that_outlasts_the_video_is_no_damage(tmp_path):
    (text := tmp_path / "a.srt").write_text("1\n00:00:00,000 --> 00:00:09,000\nGate\n")
    clip, path = encode(tmp_path / "h264.mp4"), tmp_path / "a.mkv"
    with av.open(str(clip)) as frames, av.open(str(text)) as lines, av.open(str(path), "w") as container:
        copies = {one: container.add_stream_from_template(one) for one in (*lines.streams, *frames.streams)}
        for packet in (*lines.demux(), *frames.demux()):
            if packet.size:
                packet.stream = copies[packet.stream]
                container.mux(packet)
    with Video(path) as video:
        assert video.frame_count > 2 * FRAMES
        assert video.count_frames() == FRAMES


def test_an_empty_packet_is_no_damage(tmp_path):
    """Theora repeats a frame with one."""
    with Video(encode(tmp_path / "vp8.ogv")) as video:
        (empty := av.Packet(0)).pts, empty.stream = 1, video._stream
        first, *others = video._all_packets()
        video._all_packets = lambda: [first, empty, *others]
        assert video.count_frames() == FRAMES


def test_a_video_that_goes_on_in_another_stream_is_reported(tmp_path):
    first = encode(tmp_path / "h264.ts", gaps=(25,)).read_bytes()
    path = write_clip(tmp_path / "a.ts", [TEXTURE] * 5, mpegts_start_pid="300")
    path.write_bytes(first + path.read_bytes())
    with pytest.raises(InputError, match="another video stream"):
        count_frames(path)


@pytest.mark.parametrize(
    "settings",
    ["bframes=0", "b-pyramid=normal", "slices=3", "interlaced=1", "open-gop=1", "intra-refresh=1", "cqm=jvt"],
)
def test_bare_h264_is_whole_until_a_reference_frame_is_taken_out(tmp_path, monkeypatch, settings):
    monkeypatch.setitem(KINDS, "a.h264", ("libx264", {"g": "40", "x264-params": settings}, {}))
    content = (path := encode(tmp_path / "a.h264")).read_bytes()
    assert count_frames(path) == FRAMES
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    path.write_bytes(content[: starts[12]] + content[starts[20] :])
    with pytest.raises(InputError, match="damaged near frame"):
        count_frames(path)


def test_a_cameras_trailer_is_no_damage(tmp_path):
    for name in ("h264.mp4", "h264.avi"):
        (path := encode(tmp_path / name)).write_bytes(path.read_bytes() + random.Random(0).randbytes(999))
        assert count_frames(path) == FRAMES


def test_whole_frames_lost_from_a_transport_stream_are_reported(tmp_path):
    path = write_clip(tmp_path / "a.ts", [numbered(number) for number in range(40)])
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    content = path.read_bytes()
    path.write_bytes(content[: starts[15]] + content[starts[20] :])
    with pytest.raises(InputError, match="damaged near"):
        count_frames(path)


@pytest.mark.parametrize(("name", "size"), [("h264.ts", 188), ("padded.ts", 188), ("h264.m2ts", 192)])
def test_a_loss_is_reported_when_the_videos_counter_comes_round(tmp_path, name, size):
    content = (path := encode(tmp_path / name)).read_bytes()
    with av.open(str(path)) as container:
        starts = [packet.pos // size * size for packet in container.demux() if packet.size]
    counters = {start: content[start + size - 185] & 0xF for start in starts[5:-5]}
    losses = [
        (start, end)
        for start, end in combinations(counters, 2)
        if counters[start] == counters[end] and 4 <= starts.index(end) - starts.index(start) <= 12
    ]
    assert losses
    for start, end in losses:
        path.write_bytes(content[:start] + content[end:])
        with Video(path) as video, pytest.raises(InputError, match="damaged near"):
            video.confirms_complete(FRAMES)


@pytest.mark.parametrize(("name", "fill"), [("a.mp4", bytes(376)), ("a.mkv", bytes(376)), ("a.ts", b"")], ids=len)
def test_damage_inside_a_frame_is_found_after_a_decoder_that_hides_it(tmp_path, name, fill):
    path = write_clip(tmp_path / name, [np.roll(TEXTURE, 3 * number, axis=1) for number in range(21)])
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux() if packet.is_keyframe][1] + 6 * 188
    with Video(path) as video:
        assert video.confirms_complete(21)
    content = path.read_bytes()
    path.write_bytes(content[:start] + fill + content[start + 376 :])
    with Video(path) as video, suppress(InputError):
        assert not video.confirms_complete(21)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        count_frames(path)


@pytest.mark.parametrize(("name", "start"), [("a.ts", 0.5), ("a.flv", 0.5), ("a.mp4", 0.004), ("a.h264", 0.5)])
def test_detect_names_the_file_and_fails_with_either_decoder(toy, tmp_path, decoder, name, start):
    path = write_clip(tmp_path / name, [np.roll(TEXTURE, 3 * number, axis=1) for number in range(FRAMES)])
    command = "detect", toy.path, path, "--device=cpu", "--decoder", decoder
    whole = run_cli(*command)
    assert (whole.code, whole.out.count("\n")) == (0, FRAMES)
    path.write_bytes(with_hole(path.read_bytes(), start, 0.06, "zeros"))
    holed = run_cli(*command)
    assert (holed.code, f"{name} is damaged" in holed.err) == (1, True)
