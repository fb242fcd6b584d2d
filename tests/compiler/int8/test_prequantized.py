import numpy as np
import pytest

from edgekit import graphs
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.compiler.int8 import check_quantization, quantize
from edgekit.compiler.options import ConvertOptions
from edgekit.errors import ModelError
from tests.compiler.int8.graphs import (
    error,
    input_scale,
    network,
    tensors_of,
)
from tests.support.layer_table import built_input_types

TRAINED = """
    xq = QuantizeLinear(x, scale, zero)
    xd = DequantizeLinear(xq, scale, zero)
    wq = QuantizeLinear<axis={axis}>(w, scales, zeros)
    wd = DequantizeLinear<axis={axis}>(wq, scales, zeros)
    bd = DequantizeLinear(bias, bias_scale)
    y = Conv(xd, wd, bd)
"""


def trained(axis=0, **changes):
    constants = {"scale": 0.0123, "zero": np.int8(0), "scales": [0.01, 0.02, 0.03], "zeros": np.zeros(3, np.int8)}
    constants |= {"w": (3, 3, 3, 3), "bias": np.array([5, -70, 900], np.int32), "bias_scale": 1e-3}
    return network(TRAINED.format(axis=axis), **constants | changes)


def kept():
    return quantize(trained(), (), ConvertOptions("int8")).network


def test_trained_scales_are_kept_with_no_calibration():
    tensors = tensors_of(kept().model)
    assert input_scale(tensors["xd"]) == np.float32(0.0123)
    assert input_scale(tensors["wd"]).tolist() == np.float32([0.01, 0.02, 0.03]).tolist()
    assert error(trained(), kept()) < 1e-6


def test_an_int32_bias_is_made_one_that_tensorrt_takes(caplog):
    pytest.importorskip("tensorrt_rtx")
    with pytest.raises(Exception, match="Int32"):
        build_plan(graphs.serialize(trained().model))
    assert built_input_types(graphs.serialize(kept().model), caplog)["y"] == {"Int8"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"zero": np.int8(-128)}, "QuantizeLinear xq is asymmetric"),
        ({"zero": np.uint8(0)}, "UINT8, not in signed INT8"),
        ({"scale": 0.0}, "not a positive constant"),
        ({"axis": 1}, "other than the weights' outputs"),
    ],
)
def test_what_tensorrt_cannot_take_is_refused_with_the_cause(changes, cause):
    with pytest.raises(ModelError, match=cause):
        check_quantization(trained(**changes).model)
