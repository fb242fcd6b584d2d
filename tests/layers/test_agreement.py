"""A layer's module, ONNX body and kernel each agree with the float64 reference."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.layers import LAYERS, variants
from tests.layers import builds, cases
from tests.layers.calls import onnx_model, torch_function
from tests.layers.driver import PluginError, run_on_cpu

every_layer = pytest.mark.parametrize("name", LAYERS)
TYPES = st.sampled_from([np.float32, np.float16])


def run_body(case, opset=18):
    model, feed = onnx_model(case, opset)
    onnx.checker.check_model(graphs.serialize(model), full_check=True)
    y = Session(graphs.serialize(model)).run(feed)["y"]
    assert variants.output_shape(model.graph[0], [x.shape for x in case.inputs]) == y.shape
    return y


@every_layer
@pytest.mark.filterwarnings("ignore:.*unit-size grids")
@given(data=st.data())
def test_module_matches_the_reference(name, data):
    torch = pytest.importorskip("torch")
    case = data.draw(cases.DRAWN[name])
    case.check(torch_function(case)(*map(torch.from_numpy, case.inputs)).numpy())


@every_layer
@settings(max_examples=12)
@given(data=st.data(), dtype=TYPES, opset=st.sampled_from([16, 18, 19, 20, 22]))
def test_onnx_body_matches_the_reference(name, data, dtype, opset):
    case = data.draw(cases.DRAWN[name]).typed(dtype)
    case.check(run_body(case, opset))


@every_layer
@given(data=st.data(), dtype=TYPES, reverse=st.booleans())
def test_kernel_matches_the_reference(name, data, dtype, reverse):
    case = data.draw(cases.DRAWN[name]).typed(dtype)
    case.check(run_on_cpu(case, builds.kernels_on_cpu(), reverse=reverse))


@pytest.mark.parametrize("case", cases.EVERY_KERNEL, ids=repr)
def test_every_kernel_is_right_in_both_types_and_thread_orders(case):
    for typed in (case, case.typed(np.float16)):
        for reverse in (False, True):
            typed.check(run_on_cpu(typed, builds.kernels_on_cpu(), reverse=reverse))


@pytest.mark.parametrize("decay", [1e-4, 100.0], ids=["weak", "strong"])
def test_a_long_scan_stays_finite_and_accurate(decay):
    case = cases.scan(1, 1, 6400, decay=decay)
    for typed in (case, case.typed(np.float16)):
        typed.check(run_body(typed))
        typed.check(run_on_cpu(typed, builds.kernels_on_cpu()))


@pytest.mark.parametrize("spread", [20, 400])
def test_the_softplus_holds_for_tiny_and_huge_steps(spread):
    u, delta, *others = (case := cases.scan(1, 1, 40)).inputs
    case = replace(case, inputs=(u, (delta - 0.5) * spread, *others))
    case.check(run_body(case))
    case.check(run_on_cpu(case, builds.kernels_on_cpu()))


@pytest.mark.parametrize("size", [(20, 20), (15, 23)])
def test_fourier_sums_past_the_largest_half_stay_finite(size):
    case = cases.real_fft2(1, 2, *size, power=1.0)
    case = replace(case, inputs=(case.inputs[0] * 100 + 5000,)).typed(np.float16)
    case.check(run_body(case))
    case.check(run_on_cpu(case, builds.kernels_on_cpu()))


@pytest.mark.parametrize("wild", [1e30, -1e30, np.inf, np.nan])
@pytest.mark.parametrize(
    "case",
    [cases.dysample(1, 1, 3, 4), cases.affine_sample(1, 1, 3, 4), cases.attention(1, 2, 1, 8, [(3, 4, 2)])],
    ids=repr,
)
def test_wild_positions_read_nothing_outside_and_a_nan_is_not_hidden(case, wild):
    x, positions, *others = case.inputs
    y = run_on_cpu(replace(case, inputs=(x, np.full_like(positions, wild), *others)), builds.kernels_on_cpu())
    if np.isnan(wild):
        assert np.isnan(y).all()
    elif np.isfinite(wild) or case.name != "AffineSample":  # whose products of infinities are NaN
        assert np.abs(y).max() <= np.abs(x).max()


def _with_input(case, index, change):
    return replace(case, inputs=tuple(change(x) if i == index else x for i, x in enumerate(case.inputs)))


@pytest.mark.parametrize(
    ("case", "need"),
    [
        (_with_input(cases.dysample(1, 1, 3, 4), 1, lambda x: x[:, 1:]), "offsets of"),
        (_with_input(cases.affine_sample(2, 1, 3, 4), 1, lambda x: x[:1]), "theta of"),
        (cases.affine_sample(1, 1, 3, 4, padding_mode="reflection"), "zeros or border"),
        (_with_input(cases.attention(1, 2, 1, 8, [(3, 4, 2)]), 0, lambda x: x[:, 1:]), "within the values"),
        (cases.attention(1, 2, 1, 8, [(3, 4, 65)]), "at most 64 points"),
        (_with_input(cases.inverse_real_fft2(1, 2, 3, 4), 0, lambda x: x[:, 1:]), "imaginary plane"),
        (cases.scan(1, 1, 5, states=257), "256 states"),
        (_with_input(cases.scan_2d(1, 1, 3, 4), 4, lambda x: x[..., 1:]), "a b and a c"),
    ],
    ids=str,
)
def test_shapes_that_a_kernel_cannot_take_are_refused(case, need):
    with pytest.raises(PluginError, match=need):
        run_on_cpu(case, builds.kernels_on_cpu())
