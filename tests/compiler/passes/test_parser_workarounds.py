"""What TensorRT 10.3's parser refuses or misreads is rewritten exactly, or else listed. The stand-in decides."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import graphs, sample
from edgekit.backends.onnx_runtime import Session
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.library import installed_module
from edgekit.compiler.fp16.mixed_precision import retype
from edgekit.compiler.network import Network
from edgekit.compiler.operators import find_blockers
from edgekit.compiler.passes.parser_workarounds import PARSER_PASSES
from edgekit.errors import EngineError
from edgekit.layers import variants
from edgekit.runtime.preprocess import feed_of
from tests.backends.running import engine_outputs
from tests.support.cli import run_cli
from tests.support.nets import FRAMES, altered_sample, assert_exact, detector, weights

CONSTANTS = {
    **{f"int{value}": np.int64(value) for value in (2, 3, 30)},
    "first": [0],
    "nine": 9.0,
    "rows": [8, 64],
    "square": [1, 8, 8, 8],
    "places": [[0, 1], [0, -3], [0, 1]],
    "distinct": [[0, 1], [0, -3], [0, 2]],
    "patches": weights(3, 8, 8),
    "gains": weights(8, 1)[:, 0],
    "shifts": weights(8, 1, seed=1)[:, 0],
    "mix": weights(64, 64),
    "offsets": weights(64, 1)[:, 0],
    "angles": weights(1, 8, 4) * 5,
    "grid": weights(1, 8, 8, 2) * 5,
    "repeated": np.zeros((1, 9, 8, 8), np.int64),
    "many": weights(1, 9, 8, 8),
}
WHOLE = "big = Mul(x, nine) whole = Cast<to=6>(big) {} back = Cast<to=1>(result) y = Div(back, nine)"
ROWS = "m = Reshape(x, rows) {} y = Reshape(result, square)"

REWRITTEN = {
    "ScatterND, none": (17, 'y = ScatterND<reduction="none">(x, distinct, patches)'),
    **{
        f"ScatterND, {how}": (18, f'y = ScatterND<reduction="{how}">(x, places, patches)')
        for how in ("add", "mul", "max")
    },
    "integer exponent": (17, "y = Pow(x, int3)"),
    "computed integer exponent": (17, "n = Shape<end=1>(x) y = Pow(x, n)"),
    "integer base": (17, WHOLE.format("result = Pow(whole, int2)")),
    "integer Relu": (17, WHOLE.format("result = Relu(whole)")),
    "GroupNormalization": (21, "y = GroupNormalization<num_groups=2, epsilon=0.01>(x, gains, shifts)"),
    "Gemm": (17, ROWS.format("result = Gemm<alpha=0.5, beta=2.0, transB=1>(m, mix, offsets)")),
    "Gemm of activations": (17, ROWS.format("w = Gemm<transA=1>(m, m) result = Gemm<alpha=0.1, beta=2.0>(m, w, m)")),
    "Mean": (17, "r = Relu(x) y = Mean(x, r)"),
    "MeanVarianceNormalization": (17, "y = MeanVarianceNormalization(x)"),
    "the same at opset 18": (18, "y = MeanVarianceNormalization<axes=[2, 3]>(x)"),
    "boolean reduction": (20, "s = Sign(x) b = Equal(s, x) a = ReduceMax(b, first) f = Cast<to=1>(a) y = Add(x, f)"),
    "unused indices": (17, "y, indices = MaxPool<kernel_shape=[1, 1]>(x)"),
    "RMSNormalization": (23, "y = RMSNormalization(x, gains)"),
    "Attention": (23, "y = Attention(x, x, x)"),
    "RotaryEmbedding": (23, "y = RotaryEmbedding(x, angles, angles)"),
    "Swish": (24, "y = Swish(x)"),
    "CenterCropPad": (18, "y = CenterCropPad(x, square)"),
    "GridSample": (20, 'y = GridSample<mode="linear">(x, grid)'),
}
BLOCKED = {
    "a large integer power": (17, WHOLE.format("result = Pow(whole, int30)")),
    "integer MatMul": (17, WHOLE.format("result = MatMul(whole, whole)")),
    "UINT8": (17, "a = Abs(x) u = Cast<to=2>(a) y = Cast<to=1>(u)"),
    "INT16": (17, "u = Cast<to=5>(x) y = Cast<to=1>(u)"),
    "computed axes": (17, "n = Shape<end=1>(x) s = ReduceSum(x, n) y = Add(x, s)"),
    "statistics": (17, "n, mean = LayerNormalization(x, gains) y = Add(n, mean)"),
    "aspect ratio": (18, 'y = Resize<keep_aspect_ratio_policy="not_larger">(x, , , square)'),
    "repeated indices": (17, "y = ScatterElements<axis=1>(x, repeated, many)"),
}


def rewritten(network):
    for rewrite in PARSER_PASSES.values():
        network = rewrite(network)
    return network


def in_fp16_on_the_stand_in(network):
    """Whether the engine of the FP16 graph gives the FP32 graph's outputs."""
    feed, expected = feed_of(FRAMES[0], network.spec.inputs), network.run(FRAMES[0])["scores"]
    try:
        scores = engine_outputs(ir.to_proto(retype(network.model, kept=())), feed)["scores"][0]
    except EngineError as error:
        assert "could not parse" in str(error)  # noqa: PT017
        return False
    return np.abs(scores - expected).mean() < 0.01 * expected.std()


def network_of(opset, body, **options):
    return detector(body, opset=opset, **CONSTANTS, **options)


@pytest.mark.parametrize("case", REWRITTEN)
def test_what_has_an_exact_equivalent_is_rewritten(orin, case):
    before = network_of(*REWRITTEN[case])
    after = rewritten(before)
    assert_exact(before, after)
    assert not find_blockers(after.model)
    assert in_fp16_on_the_stand_in(after)
    if case != "unused indices":  # which making the FP16 graph removes too
        assert find_blockers(before.model)
        assert not in_fp16_on_the_stand_in(before)


@pytest.mark.skipif(not installed_module(), reason="no TensorRT or TensorRT-RTX")
@pytest.mark.parametrize("case", [case for case in REWRITTEN if case == "ScatterND, none" or "Scatter" not in case])
def test_a_real_builder_takes_each_rewritten_graph(case):
    """But for a reducing scatter, which needs a stock plugin that TensorRT-RTX lacks."""
    assert build_plan(graphs.serialize(retype(rewritten(network_of(*REWRITTEN[case])).model, kept=())))


@pytest.mark.parametrize("case", BLOCKED)
def test_the_rest_is_listed(orin, case):
    network = rewritten(network_of(*BLOCKED[case]))
    assert len(find_blockers(network.model)) == 1
    with pytest.raises(EngineError, match="could not parse"):
        engine_outputs(ir.to_proto(network.model), feed_of(FRAMES[0], network.spec.inputs))


def test_convert_makes_an_engine_of_such_a_model(orin, tmp_path):
    nodes = """normal = GroupNormalization<num_groups=2>(before, gains, gains) power = Pow(normal, int2)
        row = Gather(power, first) scattered = ScatterND<reduction="none">(power, origin, row)
        small = Div(scattered, nine) after = Mean(before, before, small)"""
    channels = onnx.load(sample.MODEL).graph.initializer[0].dims[0]
    constants = CONSTANTS | {"gains": np.full(channels, 0.1), "origin": [[0]]}
    source = altered_sample(tmp_path / "m.onnx", nodes, opset=21, **constants)
    code, out, err = run_cli("convert", source, "-o", tmp_path / "b")
    assert (code, "built model.onnx (FP16)" in out, "cannot take" in err) == (0, True, False), out + err


def test_a_graph_with_none_of_these_is_left_as_it_is():
    network = network_of(21, ROWS.format("g = Gemm(m, mix, offsets) p = Pow(g, nine) result = Relu(p)"))
    assert rewritten(network) is network


def test_an_odd_global_lp_pool_is_given_magnitudes():
    before = network_of(17, "p = GlobalLpPool<p=1>(x) y = Add(x, p)")
    after = rewritten(before)
    assert_exact(before, after)
    assert [node.op_type for node in after.model.graph][1:3] == ["Abs", "GlobalLpPool"]


def test_branches_functions_and_a_layers_body_are_rewritten_too(orin):
    before = network_of(
        17,
        """top = ReduceMax<keepdims=0>(x) yes = Greater(nine, top) unused = Pow(x, int2)
        a = If(yes) <then_branch = t () => (float[1,8,8,8] p) { p = Pow(x, int2) },
                     else_branch = e () => (float[1,8,8,8] q) { q = Identity(x) }>
        b = acme.Cube(a)
        y = acme.Layer<plugin_namespace="acme">(b)""",
    )
    before.model.opset_imports["acme"] = 1
    for name in ("Cube", "Layer <plugin_namespace>"):
        text = f"""<domain: "acme", opset_import: ["": 17]>
            {name} (x) => (y) {{ n = Constant<value_int=3>() y = Pow(x, n) }}"""
        function = ir.from_proto(onnx.parser.parse_function(text))
        before.model.functions[function.identifier()] = function
    after = rewritten(before)
    assert_exact(before, after)
    assert [function.name for function in after.model.functions.values()] == ["Layer"]
    assert not find_blockers(after.model)
    assert engine_outputs(ir.to_proto(variants.without_plugins(after.model)), feed_of(FRAMES[0], after.spec.inputs))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_reducing_scatter_is_exact_for_any_shapes(shape, data):
    depth, random = data.draw(st.integers(1, len(shape))), np.random.default_rng(0)
    leading = data.draw(st.lists(st.integers(1, 3), max_size=2))
    feed = {
        "x": random.random(shape, np.float32),
        "i": random.integers(np.negative(shape[:depth]), shape[:depth], (*leading, depth)),
        "u": random.random((*leading, *shape[depth:]), np.float32),
    }
    sizes = {name: ",".join(map(str, array.shape)) for name, array in feed.items()}
    free = ",".join(["N", *map(str, shape[1:])])
    updates = f"float[{sizes['u']}]" if sizes["u"] else "float"
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        net (float[{free}] x, int64[{sizes["i"]}] i, {updates} u) => (float[{free}] y) {{
            y = ScatterND<reduction="add">(x, i, u)
        }}""")
    after = rewritten(Network(graphs.from_proto(model), None)).model
    assert "ScatterND" not in {node.op_type for node in after.graph}
    expected = feed["x"].copy()
    np.add.at(expected, tuple(np.moveaxis(feed["i"], -1, 0)), feed["u"])
    feed["u"] = np.asarray(feed["u"])
    np.testing.assert_allclose(Session(graphs.serialize(after)).run(feed)["y"], expected, rtol=1e-5)
