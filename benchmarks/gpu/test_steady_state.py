"""What a running Detector asks of CUDA, and whether its memory grows."""

import collections
import itertools
import os
import resource
from pathlib import Path

import pytest

from benchmarks.harness import Row
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.tensorrt.library import installed_module
from tests.support.backends import detector_with
from tests.support.toys import picture, toy_bundle

FRAMES = int(os.environ.get("EDGEKIT_SOAK_FRAMES", "1000000"))


@pytest.fixture
def new_detector(executor, tmp_path):
    bundle = toy_bundle(tmp_path / "toy")
    return lambda: detector_with(Gpu(), executor[1](bundle.read("model.onnx")), bundle, mapped=True)


def memory_in_use():
    """Megabytes on the host and on the GPU."""
    import cupy

    free, total = cupy.cuda.runtime.memGetInfo()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6, (total - free) / 1e6


def growth_rows(case, before):
    pairs = zip(("host", "GPU"), memory_in_use(), before, strict=True)
    return [Row(f"{case}: growth of {side} memory", now - then, "MB", limit=4) for side, now, then in pairs]


def test_cuda_calls_for_each_frame(record, executor, new_detector, photos):
    profiler = pytest.importorskip("torch.profiler")
    detector = new_detector()
    detector(photos)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        for photo in photos * 10:
            detector(photo)
    calls = collections.Counter(event.name for event in profile.events() if event.name.startswith("cu"))
    each_frame = {name: count / (10 * len(photos)) for name, count in calls.items() if count > 2}
    record(*(Row(f"On {executor[0]}, a frame: {name}", count, "calls", limit=1) for name, count in each_frame.items()))
    assert set(each_frame) == {"cudaGraphLaunch", "cudaEventRecord", "cudaEventSynchronize"}
    assert not [name for name in calls if "alloc" in name.lower()]


def test_memory_is_flat(record, executor, new_detector):
    if executor[0] == "PyTorch" and installed_module():
        pytest.skip("TensorRT is here to be soaked instead")
    frames = [picture(64 + 16 * n, 48 + 7 * n, red=(n, n, 40, 40)) for n in range(7)]
    detector, stream = new_detector(), itertools.cycle(frames)
    detector(frames * 300)
    before = memory_in_use()
    for _ in range(FRAMES // 100):
        assert all(detector(list(itertools.islice(stream, 100))))
    record(*growth_rows(f"On {executor[0]}, {FRAMES:,} frames of mixed sizes", before))
