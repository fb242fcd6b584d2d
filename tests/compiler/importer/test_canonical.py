"""Old forms that mean what a newer one does are repaired, and no others."""

import numpy as np
import pytest

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.importer import read_source
from edgekit.errors import ModelError
from tests.support.task_toys import graph, saved


def old_norm(shape, folder):
    random = np.random.default_rng(0)
    text = "(float[1,3,4,4] x) => (float[1,3,4,4] y) { y = BatchNormalization<spatial=0>(x, scale, bias, mean, var) }"
    weights = {name: random.uniform(1, 2, shape) for name in ("scale", "bias", "mean", "var")}
    model = graph(text, **weights)
    model.opset_import[0].version = 8
    return saved(model, folder / "old.onnx"), weights.values()


def test_a_norm_with_one_value_a_channel_is_spatial_whatever_it_says(tmp_path):
    path, weights = old_norm((3,), tmp_path)
    scale, bias, mean, var = (one.reshape(3, 1, 1) for one in weights)
    source, x = read_source(path), np.random.default_rng(1).random((1, 3, 4, 4), np.float32)
    for model in (source.model, source.at_own_opset):
        (y,) = Session(graphs.serialize(model)).run({"x": x}).values()
        np.testing.assert_allclose(y, (x - mean) / np.sqrt(var) * scale + bias, atol=1e-4)


def test_a_norm_with_one_value_a_pixel_is_still_refused(tmp_path):
    with pytest.raises(ModelError, match="cannot be upgraded from opset 8"):
        read_source(old_norm((3, 4, 4), tmp_path)[0])
