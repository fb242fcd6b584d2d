"""FP16 typing, checked with real half rounding."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from edgekit import graphs
from edgekit.compiler.fp16 import mixed_precision, to_half, with_half_rounding
from edgekit.compiler.fp16 import validation as precision
from edgekit.compiler.fp16.mixed_precision import retype
from edgekit.compiler.fp16.validation import ValidationSet, checked_half
from edgekit.compiler.network import Results
from edgekit.errors import VerificationError
from edgekit.progress import silent
from edgekit.tasks.registry import task_for
from tests.support.nets import FRAMES, detector, weights
from tests.support.toys import locator, picture

NORM = """
    large = Mul(x, gain)
    mean = ReduceMean<axes=[{axis}]>(large)
    centred = Sub(large, mean)
    square = {square}
    variance = ReduceMean<axes=[{axis}]>(square)
    guarded = Add(variance, epsilon)
    deviation = Sqrt(guarded)
    y = Div(centred, deviation)"""
SPLIT_LAYER_NORM = NORM.format(axis=-1, square="Pow(centred, two)")
CHANNEL_NORM = NORM.format(axis=1, square="Mul(centred, centred)")


def normed(body, gain, epsilon=10.0):
    return detector(body, gain=float(gain), two=2.0, epsilon=epsilon)


def error_in_half(source, typed, frames=FRAMES):
    onnx.checker.check_model(graphs.serialize(typed.model), full_check=True)
    rounded = with_half_rounding(typed)
    outputs = ([network.run(one) for one in frames] for network in (source, rounded))
    return task_for(source.spec).comparator.compare_outputs(*outputs).loss


def types(values):
    return [value.dtype.numpy() for value in values]


def test_a_safe_network_takes_and_gives_half_with_no_cast():
    source = detector()
    typed = to_half(source, FRAMES)[0]
    assert types([*typed.model.graph.inputs, *typed.model.graph.outputs]) == [np.float16] * 3
    assert len(typed.model.graph) == len(source.model.graph)
    assert 0 < error_in_half(source, typed) < 0.005


@pytest.mark.parametrize("body", [SPLIT_LAYER_NORM, CHANNEL_NORM], ids=["split LayerNorm", "norm over channels"])
def test_a_norm_is_protected_by_its_measured_range(body):
    source = normed(body, 600)
    assert error_in_half(source, replace(source, model=retype(source.model, ()))) > 0.1
    typed, risks = to_half(source, FRAMES)
    assert risks["square"].startswith("reaches")
    assert "x" not in risks
    assert error_in_half(source, typed) < 0.01
    assert not to_half(normed(body, 10), FRAMES)[1]


@pytest.mark.parametrize("body", [SPLIT_LAYER_NORM, CHANNEL_NORM])
def test_with_no_frames_a_norm_stays_in_fp32_whatever_its_range(body):
    assert {"square", "variance", "guarded", "deviation", "y"} <= set(to_half(normed(body, 10), ())[1])


def test_an_epsilon_too_small_for_half_still_guards_its_division():
    source = normed(SPLIT_LAYER_NORM, 1, epsilon=1e-12)
    typed = to_half(source, FRAMES)[0]
    blank = [np.zeros((64, 64, 3), np.uint8)]
    assert all(np.isfinite(tensor).all() for tensor in with_half_rounding(typed).run(blank).values())


def test_a_sum_that_would_overflow_inside_one_node_stays_in_fp32():
    body = "large = Mul(x, gain)\n mean = GlobalAveragePool(large)\n gate = Tanh(mean)\n y = Mul(x, gate)"
    assert set(to_half(detector(body, gain=2000.0), FRAMES)[1]) == {"mean"}


def test_boxes_that_the_graph_decodes_stay_in_fp32():
    source = locator(width=3001, height=8)
    frame = [picture(3001, 8, red=(2501, 2, 2999, 6))]
    typed = to_half(source, [frame])[0]
    assert types(typed.model.graph.outputs)[0] == np.float32
    assert with_half_rounding(typed).run(frame)["boxes"][0].tolist() == [2501, 2, 2999, 6]


def test_a_loop_body_and_resize_scales_keep_their_types():
    body = """
        small = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = If(yes) <
            then_branch = first () => (float[1,8,8,8] a) { a = Relu(x) },
            else_branch = second () => (float[1,8,8,8] b) { b = Neg(large) }>"""
    body = body.replace("y = If", "large = Resize(small, , scales)\n y = If")
    source = detector(body, yes=False, scales=[1.0, 1, 2, 2])
    assert error_in_half(source, to_half(source, FRAMES)[0]) < 0.005


def test_a_scale_too_small_for_half_does_not_become_zero():
    steps = np.rint(weights(8, 8, 1, 1) * 100).astype(np.int8)
    scales = np.array([0.01] * 6 + [3e-6, 1e-9], np.float32)
    body = """
        q = QuantizeLinear(x, step, zero)
        dq = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis=0>(steps, scales)
        y = Conv(dq, w)"""
    source = detector(body, step=0.02, zero=np.int8(0), steps=steps, scales=scales)
    typed = to_half(source, FRAMES)[0]
    node = next(node for node in typed.model.graph if node.outputs[0].name == "w")
    new_steps, new_scales = map(graphs.constant, node.inputs)
    assert new_scales.dtype == np.float16
    assert (new_scales > 0).all()
    moved = np.abs(new_steps.T * new_scales.astype(float) - steps.T * scales)
    assert (moved <= new_scales.astype(float) / 2).all()
    assert error_in_half(source, typed) < 0.05


@pytest.mark.parametrize(
    "body",
    ["large = Mul(x, gain)\n huge = Mul(large, gain)\n y = Div(huge, huge_gain)", SPLIT_LAYER_NORM],
    ids=["into NaN", "hidden by a division"],
)
def test_an_unmeasured_overflow_fails_the_check(body, monkeypatch):
    source = detector(body, gain=600.0, huge_gain=360000.0, two=2.0, epsilon=10.0)
    validation = ValidationSet.gather(source, FRAMES)
    assert checked_half(source, validation, silent).report["error"] < 0.01
    monkeypatch.setattr(mixed_precision, "find_risks", lambda *_: {})
    with pytest.raises(VerificationError):
        checked_half(source, validation, silent)


DARK_FRAMES = [[frame[:256, :256] // 8] for (frame,) in FRAMES]
ONLY_WHEN_BRIGHT = "over = Sub(x, level)\n bright = Relu(over)\n large = Mul(bright, gain)\n {}\n y = Add(x, added)"


def test_real_frames_outrank_generated_ones_on_which_rounding_is_magnified():
    source = detector(ONLY_WHEN_BRIGHT.format("added = Sin(large)"), level=0.4, gain=5000.0)
    half = checked_half(source, ValidationSet.gather(source, DARK_FRAMES), silent)
    assert half.report["error"] < 0.01
    assert "sensitive to rounding on generated inputs" in half.notes[0]
    for frames in ((), FRAMES):  # with no real frames, and with real frames that show the same
        with pytest.raises(VerificationError, match="outputs are off"):
            checked_half(source, ValidationSet.gather(source, frames), silent)


def test_real_frames_do_not_excuse_an_overflow_on_generated_ones(monkeypatch):
    hidden = "huge = Mul(large, gain)\n back = Div(huge, gain)\n small = Div(back, gain)\n added = Min(small, most)"
    source = detector(ONLY_WHEN_BRIGHT.format(hidden), level=0.4, gain=600.0, most=5.0)
    validation = ValidationSet.gather(source, DARK_FRAMES)
    assert not checked_half(source, validation, silent).notes
    monkeypatch.setattr(mixed_precision, "find_risks", lambda *_: {})
    with pytest.raises(VerificationError, match="outputs are off"):
        checked_half(source, validation, silent)


def test_a_failed_check_is_repaired_by_keeping_norms_in_fp32(monkeypatch):
    source = normed(CHANNEL_NORM, 600)
    monkeypatch.setattr(mixed_precision, "measure_peaks", lambda *_: {})
    report = precision.checked_half(source, ValidationSet.gather(source, FRAMES), silent).report
    assert "square" in report["kept_in_fp32"]
    assert report["agreement"] > 0.97


def test_nan_outputs_are_a_failure_and_not_an_empty_result():
    with pytest.raises(VerificationError, match="NaN"):
        Results.of(detector("y = Sqrt(x)"), FRAMES)
