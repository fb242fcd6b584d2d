"""Pruning classes keeps the scores of the others."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from edgekit import graphs
from edgekit.compiler.network import Results
from edgekit.compiler.passes import class_pruning
from edgekit.errors import InputError, VerificationError
from tests.support.nets import FRAMES, detector


@pytest.mark.parametrize("ending", ["scores = Conv(y, score_weights)", "s = Conv(y, score_weights)\n scores = Neg(s)"])
def test_pruned_classes_keep_their_scores(ending):
    source = detector(head=f"boxes = Conv(y, box_weights, box_bias)\n {ending}")
    ids = class_pruning.class_ids(source.spec, "c, 1")
    pruned = class_pruning.keep_classes(source, ids)
    onnx.checker.check_model(graphs.serialize(pruned.model), full_check=True)
    assert pruned.spec.names == ("b", "c")
    np.testing.assert_allclose(pruned.run(FRAMES[0])["scores"], source.run(FRAMES[0])["scores"][1:], atol=1e-6)
    with pytest.raises(VerificationError):
        class_pruning.check_kept(Results.of(source, FRAMES), Results.of(pruned, FRAMES), [0, 1])


def test_unknown_classes_and_softmax_heads_are_refused():
    spec = detector().spec
    for wanted in ("d", "3", [-1], " , "):
        with pytest.raises(InputError, match="no class"):
            class_pruning.class_ids(spec, wanted)
    with pytest.raises(InputError, match="classes= to the Detector"):
        class_pruning.class_ids(spec.with_head(replace(spec.head, activation="softmax")), "a")
