"""The rule that comparing nothing never passes, and samples that mix images and tensors."""

import numpy as np
import pytest

from edgekit import graphs
from edgekit.bundle import ModelSpec, Recipe, TensorInput, TensorOutput
from edgekit.compare.comparison import Budget, Check, Comparison, compare_arrays
from edgekit.compare.selftest import verdict_on
from edgekit.compiler.network import Network
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.compiler.synthetic import generated_for
from edgekit.errors import VerificationError
from edgekit.tasks.registry import task_for
from tests.support import task_toys as toys
from tests.support.nets import FRAMES, detector

GOOD = Check("outputs", True, "they match")
MIXED = ModelSpec((TensorInput("gain", (1, 1, 1), "float32", (1, 2)), Recipe("image", 32, 32)), TensorOutput())


@pytest.mark.parametrize(
    "comparison",
    [
        Comparison([GOOD], 0, seen=0),
        Comparison([], 0, seen=3),
        Comparison([Check("recall", True, "0 of 0 lost", "1", seen=0)], 0, seen=3),
        compare_arrays(np.empty(0), np.empty(0)),
        compare_arrays(np.full(3, np.nan), np.full(3, np.nan), equal_nan=True),
    ],
)
def test_having_seen_nothing_never_passes(comparison):
    assert (comparison.passed, comparison.headline[:4]) == (False, "FAIL")
    with pytest.raises(VerificationError, match="not checked"):
        comparison.require()


@pytest.mark.parametrize("spec", [detector().spec, MIXED], ids=["detections", "tensors"])
def test_no_comparator_passes_on_no_samples(spec):
    comparator = task_for(spec).comparator
    results = comparator.compare([], []), comparator.estimate_loss([], [], Budget()), verdict_on([], {}, comparator)
    assert [one.passed for one in results] == [False] * 3


def test_frames_without_objects_check_the_outputs_and_say_that_detections_were_not():
    network = detector(head="boxes = Conv(y, box_weights)\n scores = Conv(y, score_weights, low)", low=[-30.0] * 3)
    comparator = task_for(network.spec).comparator
    observations = [comparator.observe(network.run(one), one) for one in FRAMES]
    comparison = comparator.compare(observations, observations)
    assert (comparison.passed, comparison.agreement, comparison.not_checked) == (True, None, ("detections",))


def test_arrays_must_have_one_shape_and_close_values():
    values = np.arange(4.0)
    others = values + 0.05, values + 0.2, values[None]
    assert [compare_arrays(values, other, atol=0.1).passed for other in others] == [True, False, False]


def test_a_self_test_treats_each_input_of_a_mixed_sample_by_its_kind():
    model = toys.graph("(float[1,1,1,1] gain, float[1,3,32,32] image) => (float[1,3,32,32] y) { y = Mul(image, gain) }")
    network, real = Network(graphs.from_proto(model), MIXED), generated_for(MIXED)
    builder = SelfTestBuilder.for_network(network, real, real[:1])
    builder.add(["model.onnx"], "float", network)
    self_test = builder.build()
    assert [image.shape for _, image in self_test.images] == [(32, 32, 3), (32, 32, 3), (18, 32, 3)]
    assert all(gain.shape == (1, 1, 1) and 1 <= gain.item() <= 2 for gain, _ in self_test.images)
    assert len(self_test.references["model.onnx"].frames[0].faulty) == 4
