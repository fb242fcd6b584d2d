"""A pass that declines is reported. A pass with a bug is reported to users, and fails the tests."""

from dataclasses import replace

import pytest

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


def test_a_refusal_and_an_unmet_condition_are_no_bugs(rewriter):
    assert not rewriter.apply("refused", raising(ModelError("it has windows.")))
    assert not rewriter.apply("unmet", replace, condition=raising(VerificationError("it mixes images")))
    assert (rewriter.dropped, rewriter.applied) == ({"refused": "it has windows", "unmet": "it mixes images"}, [])


def test_a_bug_in_a_condition_fails_the_tests(rewriter):
    with pytest.raises(PassBugError, match="IndexError"):
        rewriter.apply("faulty", replace, condition=raising(IndexError()))
