"""The helpers on which every stage of the compiler builds."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session


@pytest.fixture(params=[3, 8], ids="IR version {}".format)
def model(request):
    """At opset 9, with one weight in an initializer and one in a Constant, as a list of floats."""
    first, second = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    nodes = [
        helper.make_node("Constant", [], ["v"], value=helper.make_tensor("v", 1, second.shape, second.ravel())),
        helper.make_node("MatMul", ["x", "v"], ["a"]),
        helper.make_node("MatMul", ["a", "w"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [1, 64]) for name in "xy")
    inputs = [x, helper.make_tensor_value_info("w", 1, [64, 64])] if request.param == 3 else [x]
    graph = helper.make_graph(nodes, "two", inputs, [y], [numpy_helper.from_array(first, "w")])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=request.param)
    return graphs.from_proto(proto)


def output_of(model, name="y"):
    return Session(graphs.serialize(model)).run({"x": np.ones((1, 64))})[name]


def parsed(body, declared=""):
    text = f'<ir_version: 8, opset_import: ["": 17]> net (float[2,200] x) => (float[N,M] y) {declared} {{ {body} }}'
    return graphs.from_proto(onnx.parser.parse_model(text))


def test_weights_are_arrays_that_every_copy_shares(model):
    source, copy = (graphs.weights_of(one) for one in (model, graphs.finish(graphs.edit(model))))
    assert graphs.weight_bytes(model) == 2 * 64 * 64 * 4
    assert all(one.numpy() is other.numpy() for one, other in zip(source.values(), copy.values(), strict=True))


def test_weights_are_hidden_from_onnx_tools_and_put_back_whole(model):
    def tool(proto):
        assert proto.ByteSize() < 500
        return proto

    np.testing.assert_array_equal(output_of(graphs.apply_onnx_tool(model, tool)), output_of(model))


def test_raising_the_opset_keeps_the_weights(model):
    upgraded = graphs.at_least_opset(model, 19)
    onnx.checker.check_model(graphs.serialize(upgraded), full_check=True)
    assert (graphs.opset_of(model), graphs.opset_of(upgraded)) == (9, 19)
    np.testing.assert_array_equal(output_of(upgraded), output_of(model))


def test_renaming_a_shared_weight_leaves_the_source_alone(model):
    source = graphs.finish(graphs.edit(model))
    before, edited = graphs.serialize(source), graphs.edit(source)
    for value in list(edited.graph.initializers.values()):
        value.name += "_renamed"
    onnx.checker.check_model(graphs.serialize(graphs.finish(edited)))
    assert graphs.serialize(source) == before
    np.testing.assert_array_equal(output_of(edited), output_of(model))


def test_an_extracted_part_has_only_the_weights_that_it_reads(model):
    part = graphs.extract(model, ["a"])
    assert [value.name for value in (*part.graph.inputs, *graphs.weights_of(part))] == ["x", "v"]
    assert output_of(part, "a").shape == (1, 64)


def test_shapes_are_inferred_from_long_integer_operands():
    parts = ", ".join(f"p{index}" for index in range(200))
    model = parsed(f"{parts} = Split<axis=1>(x, widths) y = Neg(p7)", f"<int64[200] widths = {{{'1,' * 199}1}}>")
    assert graphs.sizes(graphs.edit(model).graph.outputs[0]) == (2, 1)


BRANCH = "z = If(yes) <then_branch = t () => (float p) { p = Neg(x) }, else_branch = e () => (float q) { q = Neg(x) }>"


@pytest.mark.parametrize(
    ("body", "alike", "fused"),
    [
        ("s = Sigmoid(x) a = Mul(x, s) y = Softmax(a)", "a", "a"),
        ("s = Sigmoid(x) a = Mul(x, s) y = Concat<axis=0>(a, s)", "x", "x"),
        ("a = Add(x, one) b = Mul(a, pair) y = Relu(b)", "a", "y"),
        ("n = Shape(x) a = Relu(x) y = Reshape(a, n)", "x", "a"),
        ("y = Relu(x) a = Neg(y)", "y", "y"),
        (f"{BRANCH} y = Add(x, z)", "x", "x"),
    ],
    ids=["SiLU", "gate read elsewhere", "constant for each row", "shape read", "output", "read in a branch"],
)
def test_an_activation_ends_where_something_else_reads_into_it(body, alike, fused):
    start = parsed(body, "<float one = {1}, float[2,1] pair = {1, 2}, bool yes = {1}>").graph.inputs[0]
    assert (graphs.activation_output(start).name, graphs.activation_output(start, fused=True).name) == (alike, fused)


def test_a_nodes_inputs_include_what_its_branches_read():
    branch = next(iter(parsed(f"{BRANCH} y = Neg(z)", "<bool yes = {1}>").graph))
    assert [value.name for value in graphs.inputs_of(branch)] == ["yes", "x"]
    assert graphs.is_op(branch, "Loop", "If")
    assert not graphs.is_op(ir.Node("acme", "If", []), "If")
