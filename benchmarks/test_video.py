"""A video file against its two halves alone, and cameras on a loopback RTSP server."""

import time
from collections import Counter
from itertools import islice

import cv2
import numpy as np
import pytest

import edgekit
from benchmarks.harness import Row
from edgekit.video.video_file import Video
from tests.video import conftest as shared
from tests.video.rig import own_port, write_clip

COUNT = 100
ROUNDS = 5

toy, server, decoder = shared.toy, shared.server, shared.decoder


@pytest.fixture(scope="module")
def yolov8n(data, tmp_path_factory):
    output = tmp_path_factory.mktemp("yolov8n") / "model.edgekit"
    return edgekit.convert(data / "models/yolov8n.onnx", output, "fp32", frame=(1920, 1080), build=False)


def timed(work):
    """The milliseconds a frame, on the clock and of CPU time."""
    time.sleep(0.1)  # for the last contender's threads to stop spinning
    clock, cpu = time.perf_counter(), time.process_time()
    assert sum(1 for _ in work()) == COUNT
    return (time.perf_counter() - clock) * 1e3 / COUNT, (time.process_time() - cpu) * 1e3 / COUNT


@pytest.mark.parametrize("size", [(768, 432), (1920, 1080)], ids=str)
def test_a_video_file(record, data, yolov8n, tmp_path, size):
    with Video(next((data / "video").glob("*.mp4"))) as source:
        frames = [cv2.resize(frame, size) for frame in islice(source, 50, 50 + COUNT)]
    clip = write_clip(tmp_path / "clip.mp4", frames, key_interval=30, quality=23)

    def decoding():
        with Video(clip) as video:
            yield from video.pictures()

    pictures = list(decoding())
    with edgekit.Detector(yolov8n, device="cpu") as detector:
        contenders = {
            "both": lambda: detector.watch(clip, decoder="ffmpeg"),
            "decoding alone": decoding,
            "detecting alone": lambda: (detector(picture.pixels, picture.color) for picture in pictures),
        }
        rounds = [[timed(work) for work in contenders.values()] for _ in range(ROUNDS)]
    rows = []
    for measure, figures in zip(("clock", "CPU time"), np.median(rounds, axis=0).T.tolist(), strict=True):
        slower, name = max(zip(figures[1:], list(contenders)[1:], strict=True))
        case = f"watch, yolov8n, {size[1]}p H.264 file, a frame, {measure}"
        rows.append(Row(case, figures[0], peer=name, peer_value=slower, target=0.9))
    record(*rows)


def test_healthy_cameras_beside_dead_and_stalled_ones(record, toy, server, decoder):
    seconds, stalling, resizing = 10, server.camera(fps=25), server.camera(fps=25)
    with edgekit.Detector(toy, device="cpu") as detector, own_port() as dead:

        def interval(sources, disturb=lambda: None):
            """The milliseconds between two events of the camera that had the fewest, of those that are healthy."""
            counts = Counter()
            with detector.watch(sources, decoder=decoder) as events:
                while len(counts) < len(sources):
                    counts[next(events).camera] += 1
                counts.clear()
                disturb()
                end = time.monotonic() + seconds
                while time.monotonic() < end:
                    counts[next(events).camera] += 1
            return seconds * 1e3 / min(counts[name] for name in ("steady", "resizing") if name in sources)

        def disturb():
            server.change(stalling, silent=True)
            server.change(resizing, larger)

        larger, steady = server.clip((128, 96)), {"steady": server.camera(fps=25)}
        alone = interval(steady)
        together = interval(steady | {"dead": dead, "stalling": stalling, "resizing": resizing}, disturb)
    case = f"Between a healthy camera's events, of four, {decoder}"
    record(Row(case, together, peer="one camera alone", peer_value=alone, target=0.95))


def test_the_age_of_frames_for_a_slow_caller(record, toy, server, decoder):
    """A 30 fps camera and a 5 fps caller, for a minute."""
    ages = []
    with edgekit.Detector(toy, device="cpu") as detector:
        for event in islice(detector.watch(server.camera(), decoder=decoder), 300):
            assert not event.outage
            ages.append(event.age * 1e3)
            time.sleep(0.2)
    record(Row(f"The oldest frame that a 5 fps caller gets in 60 s, {decoder}", max(ages), limit=300))
