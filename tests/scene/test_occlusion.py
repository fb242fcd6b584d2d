"""What the memory map does to AP50, with its default settings. Run with -s to see the figures."""

import itertools

import pytest

import edgekit
from edgekit.evaluation import score
from edgekit.scene import MemoryMap, Scale
from edgekit.video.video_file import Video
from tests.scene.sequences import METRES_A_PIXEL, behind_leaves, drive

pytestmark = pytest.mark.slow

THRESHOLDS = (0.25, 0.02)  # as deployed, and so low that AP sees nearly the whole ranking


def assert_helps(bundle, sequences, ground, leaf, cover, **settings):
    gains = []
    for conf in THRESHOLDS:
        truth, plain, helped = [], [], []
        with edgekit.Detector(bundle, conf=conf, device="cpu") as detector:
            for sequence in sequences:
                memory = MemoryMap(ground, **settings)
                for frame, labels, pose in sequence:
                    shown = behind_leaves(frame, len(truth), leaf, cover)
                    truth.append(labels)
                    plain.append(detector(shown))
                    helped.append(memory.detect(detector, shown, pose))
        before, after = score(truth, plain).map50, score(truth, helped).map50
        print(f"\n{len(truth)} frames, {cover:.0%} hidden, conf {conf}: AP50 {before:.4f} -> {after:.4f}")
        gains.append(after - before)
    assert min(gains) > 0 if cover else min(gains) >= 0


@pytest.fixture(scope="module")
def converted(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("occlusion")
    names = ("yolox-nano", "yolo26n-e2e")
    return [edgekit.convert(data / f"models/{name}.onnx", folder / name, "fp32", build=False) for name in names]


@pytest.fixture(scope="module")
def walk(data, converted):
    """Real footage, model-labelled: a person is what a stronger model finds in the clear frame."""
    with Video(data / "video/one-by-one-person-detection.mp4") as video:
        frames = list(itertools.islice(video, 450))
    with edgekit.Detector(converted[1], conf=0.5, device="cpu") as labeller:
        return [(frame, labeller(frame, classes="person"), None) for frame in frames]


@pytest.mark.parametrize("cover", [0, 0.2])
def test_people_before_a_fixed_camera(converted, walk, cover):
    ground = Scale(1.7, pixels=300)  # roughly: this camera is not calibrated
    assert_helps(converted[0], [walk], ground, 30, cover, class_ids=[0])


@pytest.mark.xfail(raises=AssertionError, reason="AP50 falls by up to 0.0005 at the low threshold: see docs/scenes.md")
@pytest.mark.parametrize("cover", [0, 0.2])
def test_debris_from_a_moving_platform(sample_bundle, cover):
    assert_helps(sample_bundle, [list(drive(seed)) for seed in range(1, 9)], Scale(METRES_A_PIXEL), 12, cover)
