"""A pass that declines is reported. A pass with a bug is reported to users, and fails the tests."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from edgekit import graphs
from edgekit.compiler.network import Results
from edgekit.compiler.passes.rewriting import PassBugError, Rewriter
from edgekit.errors import ModelError, VerificationError
from tests.support.nets import FRAMES, detector


@pytest.fixture
def rewriter():
    return Rewriter(FRAMES, Results.of(detector(), FRAMES))


def raising(error):
    def fail(network):
        raise error

    return fail


BUGS = {
    "an exception": (lambda network: [][0], "internal error, IndexError"),
    "an invalid graph": (lambda network: detector("y = Relu(x, x)"), "ONNX Runtime"),
    "other results": (lambda network: detector("y = Abs(x)"), "outputs"),
    "NaN": (lambda network: detector("y = Sqrt(x)"), "NaN"),
}


@pytest.mark.parametrize(("rewrite", "cause"), BUGS.values(), ids=BUGS)
def test_a_bug_fails_the_tests_and_is_a_note_for_users(rewriter, rewrite, cause, monkeypatch):
    source = rewriter.network
    with pytest.raises(PassBugError, match="faulty"):
        rewriter.apply("faulty", rewrite)
    monkeypatch.delenv("EDGEKIT_STRICT")
    assert not rewriter.apply("faulty", rewrite)
    assert cause in rewriter.dropped["faulty"]
    assert (rewriter.network, rewriter.applied) == (source, [])


def scale_in_place(model):
    graphs.constant(model.graph.initializers["w"])[...] *= 2


def replace_weights(model):
    model.graph.initializers["w"].const_value = ir.tensor(np.float32([2]))


def replace_operand(model):
    graphs.set_operand(model.graph[1], 1, np.float32([2]))


def replace_operator(model):
    model.graph[1].op_type = "Add"


@pytest.fixture
def with_weights(monkeypatch):
    monkeypatch.delenv("EDGEKIT_STRICT")
    return Rewriter(FRAMES, Results.of(detector("y = Mul(x, w)", w=np.float32([1])), FRAMES))


@pytest.mark.parametrize("change", [replace_weights, replace_operand, replace_operator])
@pytest.mark.parametrize("result", [lambda network: network, replace], ids=["itself", "a copy"])
def test_a_pass_that_edits_its_input_stops_even_a_users_conversion(with_weights, change, result):
    with pytest.raises(PassBugError, match="changed the graph"):
        with_weights.apply("faulty", lambda network: change(network.model) or result(network))


def test_a_pass_cannot_write_into_shared_weights(with_weights):
    assert not with_weights.apply("faulty", lambda network: scale_in_place(network.model))
    assert "read-only" in with_weights.dropped["faulty"]
    assert graphs.constant(with_weights.network.model.graph.initializers["w"]) == 1


def test_a_refusal_and_an_unmet_condition_are_no_bugs(rewriter):
    assert not rewriter.apply("refused", raising(ModelError("it has windows.")))
    assert not rewriter.apply("unmet", replace, condition=raising(VerificationError("it mixes images")))
    assert (rewriter.dropped, rewriter.applied) == ({"refused": "it has windows", "unmet": "it mixes images"}, [])


def test_a_bug_in_a_condition_fails_the_tests(rewriter):
    with pytest.raises(PassBugError, match="IndexError"):
        rewriter.apply("faulty", replace, condition=raising(IndexError()))
