"""One detector gives the same head however its graph was written."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import edgekit
from edgekit import sample
from edgekit.errors import ModelError
from tests.compiler.heads import toys
from tests.compiler.heads.test_families import channels_first
from tests.compiler.heads.toys import HEIGHT, WIDTH, assert_reads_like, exported, nn, recognised, torch


class Wrapped(nn.Module):
    """A detector behind a step that prepares its input."""

    def __init__(self, prepare, channels=3):
        super().__init__()
        self.prepare, self.detector = prepare, toys.distances(3, channels_first, channels=channels)

    def forward(self, *inputs):
        return self.detector(self.prepare(*inputs))

    def truth(self, *inputs):
        return self.detector.truth(self.prepare(*inputs))


@pytest.fixture(scope="module")
def toy():
    return toys.distances(3, channels_first)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("opset", [9, 10, 13, 20])
def test_any_opset_computes_the_same(opset, mode, tmp_path):
    toy = Wrapped(lambda x: nn.functional.interpolate(nn.functional.avg_pool2d(x, 2), scale_factor=2, mode=mode))
    model = exported(toy, opset=opset)
    network = recognised(model, tmp_path).network
    assert network.model.opset_imports[""] >= 17
    assert network.spec.head.coding == "ltrb"
    if opset > 10 or mode == "nearest":  # PyTorch cannot write its own bilinear resize in an older opset
        assert_reads_like(network, toy)


def test_half_precision_is_widened(tmp_path):
    toy = toys.anchored(3, lambda toy, maps: [raw for (raw,) in maps], toys.STANDARD_ANCHORS).half().float()
    model = exported(toy)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("float16"), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    network = recognised(model, tmp_path).network
    assert {value.const_value.dtype for value in network.model.graph.initializers.values()} == {onnx.TensorProto.FLOAT}
    assert_reads_like(network, toy)


def test_weights_listed_as_inputs_and_nodes_out_of_order(toy, tmp_path):
    model = exported(toy)
    for tensor in model.graph.initializer:
        model.graph.input.insert(0, onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    model.graph.node.reverse()
    assert_reads_like(recognised(model, tmp_path).network, toy)


def test_bytes_with_channels_last(tmp_path):
    toy = Wrapped(lambda x: x.permute(0, 3, 1, 2).float() / 255)
    model = exported(toy, example=torch.zeros(1, HEIGHT, WIDTH, 3, dtype=torch.uint8))
    network = recognised(model, tmp_path).network
    (recipe,) = network.spec.recipes
    assert (recipe.layout, recipe.std, network.spec.origins["std"]) == ("nhwc", (1, 1, 1), "read")
    assert_reads_like(network, toy)


def test_a_graph_that_divides_by_255_is_not_fed_fractions_whatever_its_exporter(tmp_path):
    model = exported(Wrapped(lambda x: x / 255), stride="32", names="['a', 'b', 'c']")
    assert recognised(model, tmp_path).network.spec.recipes[0].std == (1, 1, 1)


def test_an_image_with_no_batch_axis(tmp_path):
    toy = Wrapped(lambda x: x.reshape(1, 3, HEIGHT, WIDTH))
    assert_reads_like(recognised(exported(toy, example=torch.rand(3, HEIGHT, WIDTH)), tmp_path).network, toy)


def test_a_colour_and_a_grey_input_each_get_a_recipe(tmp_path):
    toy = Wrapped(lambda color, heat: torch.cat([color, heat], 1), channels=4)
    stated = '[{"color": "bgr", "mean": [0], "std": [255]}, {"color": "gray", "mean": [100], "std": [50]}]'
    model = exported(toy, torch.rand(1, 1, HEIGHT, WIDTH), **{"edgekit.recipe": stated})
    network = recognised(model, tmp_path).network
    assert [(recipe.color, recipe.std[0]) for recipe in network.spec.recipes] == [("bgr", 255), ("gray", 50)]
    assert_reads_like(network, toy)


def test_one_channel(tmp_path):
    toy = toys.distances(3, channels_first, channels=1)
    network = recognised(exported(toy, example=torch.rand(1, 1, HEIGHT, WIDTH)), tmp_path).network
    assert network.spec.recipes[0].color == "gray"
    assert_reads_like(network, toy)


def test_a_mask_of_valid_pixels_is_folded_away(tmp_path):
    toy = Wrapped(lambda x, mask=None: x if mask is None else x * mask[:, None])
    model = exported(toy, torch.ones(1, HEIGHT, WIDTH, dtype=torch.int64))
    assert_reads_like(recognised(model, tmp_path).network, toy)


def test_an_input_that_is_no_image_is_refused(tmp_path):
    model = exported(Wrapped(lambda x, prompt: x * prompt.sum()), torch.rand(1, 77))
    with pytest.raises(ModelError, match=r"takes images \[1, 3, 128, 192\], .* \[1, 77\]"):
        recognised(model, tmp_path)


def test_a_fixed_batch_is_kept(toy, tmp_path):
    network = recognised(exported(toy, example=torch.rand(3, 3, HEIGHT, WIDTH)), tmp_path).network
    assert network.spec.batch == network.session.fixed_batch == 3
    assert_reads_like(network, toy)


def test_a_free_batch_that_mixes_its_images_is_fixed_at_one(toy, tmp_path):
    assert recognised(exported(toy, free=[0]), tmp_path).network.session.fixed_batch is None
    assert recognised(exported(Wrapped(lambda x: x[:1]), free=[0]), tmp_path).network.session.fixed_batch == 1


def test_a_free_size_is_given_read_or_assumed(toy, tmp_path):
    def size_of(result):
        (recipe,) = result.network.spec.recipes
        assert_reads_like(result.network, toy)
        return recipe.width, recipe.height, result.network.spec.origins["size"]

    stated = exported(toy, free=[2, 3], imgsz="[96, 160]")
    assert size_of(recognised(stated, tmp_path)) == (160, 96, "read")
    assert size_of(recognised(stated, tmp_path, size=(64, 224))) == (64, 224, "given")
    assumed = recognised(exported(toy, free=[2, 3]), tmp_path, color="bgr")
    assert size_of(assumed) == (640, 640, "assumed")
    assert "640x640 is assumed" in assumed.notes[0]
    resized = assumed.at_size((256, 96)).spec.recipes[0]
    assert (resized.width, resized.height, resized.color) == (256, 96, "bgr")


def test_a_size_that_contradicts_the_graph_is_refused_quoting_both(toy, tmp_path):
    onnx.save(exported(toy), tmp_path / "fixed.onnx")
    with pytest.raises(ModelError, match=r"given as 416x416, but .* takes only 192x128"):
        edgekit.convert(tmp_path / "fixed.onnx", tmp_path / "bundle", task="segment", size=(416, 416))
    stale = exported(toy, imgsz="[416, 416]")
    with pytest.raises(ModelError, match=r"metadata says 416x416, but .* takes only 192x128"):
        recognised(stale, tmp_path)
    assert recognised(stale, tmp_path, size=(192, 128)).network.spec.recipes[0].width == 192


def test_operators_that_onnx_lacks_are_listed_together(toy, tmp_path):
    model = exported(toy)
    model.opset_import.add(domain="custom", version=1)
    for index, node in enumerate(node for node in model.graph.node if node.op_type == "Tanh"):
        node.domain, node.op_type = "custom", f"Odd{index}"
    with pytest.raises(ModelError, match="uses Odd0, Odd1, Odd2, which ONNX does not define"):
        recognised(model, tmp_path)


@pytest.mark.parametrize("opset", [13, 17])
def test_a_function_that_stands_for_a_plugin_is_kept(opset, toy, tmp_path):
    model = exported(toy, opset=opset)
    model.ir_version = 8
    model.opset_import.add(domain="custom", version=1)
    header = f'<domain: "custom", opset_import: ["": {opset}]>'
    model.functions.append(onnx.parser.parse_function(header + "Squash <plugin_namespace> (x) => (y) { y = Tanh(x) }"))
    node = next(node for node in model.graph.node if node.op_type == "Tanh")
    node.domain, node.op_type = "custom", "Squash"
    node.attribute.append(onnx.helper.make_attribute("plugin_namespace", "custom"))
    network = recognised(model, tmp_path).network
    assert "Squash" in {node.op_type for node in network.model.graph}
    assert_reads_like(network, toy)


@pytest.mark.parametrize("operators", [["Conv"], None])
def test_a_graph_that_another_tool_quantized_keeps_its_pairs_and_gets_nms(operators, tmp_path):
    feeds = (
        {"images": scene.transpose(2, 0, 1)[None] / np.float32(255)} for scene in [sample.scene(0, 320, 320).image]
    )
    quantization.quantize_static(
        sample.MODEL,
        tmp_path / "quantized.onnx",
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=operators,
        extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
    )
    network = recognised(onnx.load(tmp_path / "quantized.onnx"), tmp_path).network
    assert (network.spec.head.classes, network.spec.head.iou) == (len(sample.NAMES), 0.7)
    assert "QuantizeLinear" in {node.op_type for node in network.model.graph}


def test_corners_in_other_units_than_the_inputs_pixels_are_refused(tmp_path):
    model = onnx.load(sample.MODEL)
    to_corners = """
        to_corners (float[1, 9, 2100] table) => (float[1, 4, 2100] boxes, float[1, 5, 2100] scores)
        <int64[3] parts = {2, 2, 5}, float half = {0.5}, float unit = {0.8}> {
            centres, sizes, scores = Split <axis = 1> (table, parts)
            reach = Mul(sizes, half)
            first = Sub(centres, reach)
            last = Add(centres, reach)
            corners = Concat <axis = 1> (first, last)
            boxes = Mul(corners, unit)
        }
    """
    graph = onnx.compose.merge_graphs(model.graph, onnx.parser.parse_graph(to_corners), [("output0", "table")])
    model.graph.CopyFrom(graph)
    with pytest.raises(ModelError, match="do not follow their objects"):
        recognised(model, tmp_path, [[sample.scene(seed).image] for seed in range(4)])
