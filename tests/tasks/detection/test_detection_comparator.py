"""Convert's checks see a change that leaves every upright box and score alone."""

import numpy as np
import pytest

from edgekit.compare.comparison import Budget
from edgekit.errors import VerificationError
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions
from tests.support.matching import check_close, check_same_detections
from tests.support.shapes import boxes_only, first_image, random_extras

pytestmark = pytest.mark.parametrize("kind", ["masks", "keypoints", "raw angle"])


def with_noise(kind, *sizes):
    """A spec, and its outputs with each amount of noise in the extra channels."""
    rng = np.random.default_rng(0)
    spec, outputs = random_extras(rng, kind, strides=(16,), reach=3, bias=-1)
    span, runs = spec.head.levels[0].extra, []
    noise = rng.normal(0, 1, outputs[span.output].shape[1:])
    (noise.T if span.channels_last else noise)[: span.channel] = 0
    for size in sizes:
        runs.append(first_image(outputs) | {span.output: np.float32(outputs[span.output][0] + size * noise)})
    return spec, runs


def test_rewrites_and_fp16(kind):
    spec, runs = with_noise(kind, 0, 1e-6, 0.1, 3)
    plain, rounded, moved, broken = ([postprocess(run, spec, CallOptions(suppress=False))] for run in runs)
    for other in (moved, broken):
        other[0].xyxy = plain[0].xyxy
    check_same_detections(plain, rounded)
    with pytest.raises(VerificationError):
        check_same_detections(plain, moved)
    with pytest.raises(VerificationError):
        check_close(plain, broken, 0.95)


def test_the_int8_estimate_grows_with_the_square_of_small_noise(kind):
    spec, runs = with_noise(kind, 0, 0, 0.02, 0.08, 1)

    def drops(spec):
        comparator = task_for(spec).comparator
        reference, *others = ([comparator.digest(run, Budget())] for run in runs)
        return [comparator.estimate_loss(reference, other, Budget()).loss for other in others]

    none, slight, more, broken = drops(spec)
    assert none == pytest.approx(0, abs=1e-4)
    assert 0 < 5 * slight < more
    assert broken > 5
    assert drops(boxes_only(spec)) == [0] * 4
