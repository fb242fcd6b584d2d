import numpy as np
import pytest

from edgekit.bundle import DenseOutput, Map, ModelSpec, Recipe
from edgekit.compare.comparison import Budget
from edgekit.tasks.registry import task_for

MASK = Map("out", "mask", 1, 200, 200)


def estimate(one, ours, theirs):
    spec = ModelSpec((Recipe("image", one.width, one.height),), DenseOutput((one,)))
    comparator, budget = task_for(spec).comparator, Budget(50)
    return comparator.estimate_loss(*([comparator.digest({"out": side}, budget)] for side in (ours, theirs)), budget)


def test_a_lost_target_fails_although_the_overlap_hides_it():
    ours = np.zeros((1, 200, 200), np.float32)
    ours[0, :100], ours[0, 150, 150] = 1, 1

    def failed(row):
        theirs = np.zeros_like(ours)
        theirs[0, :100], theirs[0, row, 150] = 1, 1
        result = estimate(MASK, ours, theirs)
        assert result.loss < 0.05
        return [check.text for check in result.failures]

    assert (failed(0), failed(152), failed(153)) == (["1 of 2 lost"], [], ["1 of 2 lost"])


def test_a_rare_class_counts_as_much_as_a_common_one():
    theirs = np.zeros((3, 99, 99), np.float32)
    theirs[0] = 20
    ours = theirs.copy()
    ours[2, :3, :3] = 40
    assert estimate(Map("out", "classes", 3, 99, 99, logits=True), ours, theirs).loss == pytest.approx(50, 0.01)


def test_empty_masks_are_not_checked():
    result = estimate(MASK, *np.zeros((2, 1, 200, 200), np.float32))
    assert (result.passed, result.checks) == (False, ())
    assert result.not_checked == ("out: soft IoU lost", "out: targets", "out: false targets")
