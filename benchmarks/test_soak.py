"""Memory over a long run on the CPU. The GPU's is in gpu/test_steady_state.py."""

import itertools

import edgekit
from benchmarks.harness import Row
from edgekit.benchmark.latency import resident_megabytes
from tests.support.toys import picture, toy_bundle


def test_memory_is_flat_over_100_000_frames(record, tmp_path):
    frames = itertools.cycle([picture(64 + 16 * n, 48 + 7 * n, red=(n, n, 40, 40)) for n in range(7)])
    with edgekit.Detector(toy_bundle(tmp_path / "toy"), device="cpu") as detector:

        def run(count):
            for _ in range(count // 2):
                assert detector(next(frames))
                assert detector.submit(next(frames)).result()

        run(2000)
        before = resident_megabytes()
        run(100_000)
        record(Row("Growth of memory over 100,000 frames of mixed sizes", resident_megabytes() - before, "MB", limit=2))
