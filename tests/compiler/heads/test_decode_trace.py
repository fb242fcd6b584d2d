"""What the first run of a source model checks. None of it passes on values that are all NaN."""

from dataclasses import replace

import pytest

from edgekit import graphs
from edgekit.bundle import Recipe
from edgekit.compiler.heads.decode_trace import cut_at, probe
from edgekit.compiler.importer import read_source
from edgekit.errors import ModelError
from tests.support.task_toys import graph, saved

RECIPES = [Recipe("x", 8, 8)]
FINITE, ALL_NAN = "y = Sqrt(x)", "e = Exp(x) n = Neg(e) y = Sqrt(n)"


def source_of(body, folder, opset=17):
    model = graph(f"(float[N,3,8,8] x) => (float[N,3,8,8] y) {{ {body} }}")
    model.opset_import[0].version = opset
    return read_source(saved(model, folder / "model.onnx"))


@pytest.mark.parametrize(("body", "batch"), [(FINITE, None), (ALL_NAN, 1)])
def test_a_batch_axis_stays_free_only_if_finite_values_show_that_it_works(body, batch, tmp_path):
    model = cut_at(probe(source_of(body, tmp_path), RECIPES), ["y"])
    assert graphs.sizes(model.graph.inputs[0])[0] == batch


def test_an_upgraded_opset_must_give_the_same_finite_values(tmp_path):
    source = source_of(FINITE, tmp_path, 13)
    probe(source, RECIPES)
    with pytest.raises(ModelError, match="from opset 13 changes its results"):
        probe(replace(source, model=source_of("y = Exp(x)", tmp_path).model), RECIPES)
    with pytest.raises(ModelError, match=r"no finite value.*opset 13 cannot be checked"):
        probe(source_of(ALL_NAN, tmp_path, 13), RECIPES)
