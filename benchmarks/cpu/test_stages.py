"""Each stage of a call, and NMS by itself."""

from collections import defaultdict
from itertools import cycle

import numpy as np
import pytest

from benchmarks.harness import Row, Timing, alternate, rows_of
from edgekit.tasks.detection.decode import Candidates
from edgekit.tasks.detection.nms import suppress
from tests.support.crowds import crowd

PEER_STAGES = {"preprocess": "preprocess", "network": "inference", "postprocess": "postprocess"}


def test_stages(benchmark, record, detector, peer, frames):
    """Each side reports its own stages, timed inside whole calls, where the network has just emptied the caches."""
    ours, theirs, upcoming = detector(), peer(), cycle(frames)
    our_times, their_times = defaultdict(list), defaultdict(list)

    def run_ours():
        for stage, seconds in ours.stage_times(next(upcoming), runs=1).items():
            our_times[stage] += seconds

    def run_theirs():
        milliseconds = theirs(next(upcoming))[0].speed
        for stage, name in PEER_STAGES.items():
            their_times[stage].append(milliseconds[name] / 1e3)

    alternate({"edgekit": run_ours, "Ultralytics": run_theirs}, blocks=6, calls=16, benchmark=benchmark)
    for times in (our_times, their_times):
        times["all but the network"] = np.add(times["preprocess"], times["postprocess"]).tolist()
    for stage, seconds in our_times.items():
        timings = {"edgekit": Timing(seconds), "Ultralytics": Timing(their_times[stage])}
        record(*rows_of(f"Stage: {stage}", timings, None, None if stage in PEER_STAGES else 1.0))


def nms_contenders(count, limit):
    """One class, which is the hardest case, and ten near copies of each object."""
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    candidates = Candidates(*crowd(np.random.default_rng(0), count, classes=1))
    boxes, scores = map(torch.from_numpy, candidates[:2])
    return {
        "edgekit": lambda: suppress(candidates, 0.7, limit),
        "torchvision": lambda: torchvision.ops.nms(boxes, scores, 0.7)[:limit].numpy(),
    }


@pytest.mark.parametrize("count", [100, 1_000, 10_000, 30_000])
@pytest.mark.parametrize("keep", ["best 300", "all"])
def test_nms(compare, count, keep):
    contenders = nms_contenders(count, count if keep == "all" else 300)
    assert set(contenders["edgekit"]()) == set(contenders["torchvision"]())
    calls = 1 if count > 1_000 else 20
    compare(f"NMS of {count:,}, keeping {keep}", contenders, blocks=3, calls=calls, warmup=1, pause=0.02)


def test_nms_growth(record):
    """The exponent of time against candidates, when none can be left unexamined: 1 is linear and 2 quadratic."""
    scenes = {str(count): Candidates(*crowd(np.random.default_rng(0), count, classes=1)) for count in (3_000, 30_000)}
    timings = alternate({name: lambda one=one: suppress(one, 0.7, 30_000) for name, one in scenes.items()}, 3, 3, 1, 0)
    exponent = float(np.log10(timings["30000"].median / timings["3000"].median))
    record(Row("NMS growth exponent, 3,000 to 30,000", exponent, "", limit=1.5))
