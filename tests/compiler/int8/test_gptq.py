import numpy as np

from edgekit.compiler.int8 import gptq
from edgekit.compiler.int8.qdq import QuantParams, round_to_nearest, with_qdq
from tests.compiler.int8.graphs import (
    calibrated,
    error,
    network,
)


def test_gptq_weights_beat_the_nearest_ones_on_unseen_frames():
    source = network(
        "a = Conv<pads=[1,1,1,1]>(x, w0) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w1) y = Conv(c, w2)",
        w0=(96, 3, 3, 3),
        w1=np.random.default_rng(0).standard_t(2, (16, 96, 3, 3)),  # a few large ones make the steps coarse
        w2=(4, 16, 1, 1),
    )
    graph, ours = calibrated(source)
    plain = [QuantParams(one.group, one.scale, {x: round_to_nearest(x) for x in one.group.layers}, {}) for one in ours]
    assert error(source, with_qdq(graph, ours)) < 0.8 * error(source, with_qdq(graph, plain))


def test_int8_weights_do_not_depend_on_how_the_work_is_divided(monkeypatch):
    source = network(
        "a = Conv<pads=[1,1,1,1]>(x, w0) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w1) y = Conv(c, w2)",
        w0=(32, 3, 3, 3),
        w1=(16, 32, 3, 3),
        w2=(4, 16, 1, 1),
    )

    def numbers():
        weights = [one for group in calibrated(source)[1] for one in group.weights.values()]
        return [(one.values.tolist(), one.scales.tolist(), one.bias.tolist()) for one in weights]

    monkeypatch.setattr(gptq, "_MAX_BLOCK", 72)
    at_once = numbers()
    monkeypatch.setattr(gptq, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(gptq, "_SOLVER_BYTES", 0)
    monkeypatch.setattr(gptq, "_SOLVER_BYTES_PER_WEIGHT_BYTE", 0)
    assert len(at_once) == 2
    assert numbers() == at_once
