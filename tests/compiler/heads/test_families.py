"""Each way of exporting a head is read as the model itself reads it, or is refused."""

import onnx
import pytest

from edgekit.errors import ModelError
from tests.compiler.heads import toys
from tests.compiler.heads.toys import HEIGHT, UNIT_RGB, WIDTH, centred, corners, exported, recognised, rows, torch

FRAME = torch.tensor([WIDTH, HEIGHT] * 2)


def channels_first(toy, maps):
    xyxy, scores = toy.decode(maps)
    return torch.cat([centred(xyxy), scores], -1).transpose(1, 2)


def normalised(toy, maps):
    xyxy, scores = toy.decode(maps)
    return torch.cat([centred(xyxy) / FRAME, scores], -1)


def with_objectness(toy, maps):
    xyxy, scores, objectness = toy.decode(maps)
    return torch.cat([centred(xyxy), objectness, scores], -1)


def with_a_column_of_ones(toy, maps):
    xyxy, scores = toy.decode(maps)
    return torch.cat([centred(xyxy), torch.ones_like(scores[..., :1]), scores], -1)


def apart(toy, maps):
    xyxy, scores, *objectness = toy.decode(maps)
    return xyxy, scores * objectness[0] if objectness else scores


def apart_normalised(toy, maps):
    xyxy, scores = toy.decode(maps)
    return scores, xyxy / FRAME


def y_first(toy, maps):
    xyxy, scores = toy.decode(maps)
    return (xyxy / FRAME)[..., [1, 0, 3, 2]], scores


def best_class(toy, maps):
    xyxy, scores = apart(toy, maps)
    score, label = scores.max(-1, keepdim=True)
    return torch.cat([xyxy, score, label.float()], -1)


def top_pairs(xyxy, scores, count=20):
    score, index = scores.flatten(1).topk(count)
    box = xyxy.gather(1, (index // scores.shape[2])[..., None].repeat(1, 1, 4))
    return index % scores.shape[2], box, score


def top_k_of_pairs(toy, maps):
    label, box, score = top_pairs(*toy.decode(maps))
    return torch.cat([box, score[..., None], label[..., None].float()], -1)


def top_k_of_boxes(toy, maps):
    table = best_class(toy, maps)
    return table.gather(1, table[..., 4].topk(20)[1][..., None].repeat(1, 1, 6))


def nms(first_class=0):
    def ending(toy, maps):
        xyxy, scores = apart(toy, maps)
        image, label, box = toys.Suppress.apply(xyxy, scores[..., first_class:].transpose(1, 2)).unbind(1)
        label = label + first_class
        return torch.cat(
            [torch.stack([image, label], 1).float(), scores[image, box, label][:, None], xyxy[image, box]], 1
        )

    return ending


def raw_maps(toy, maps):
    return [torch.cat(level, 1) for level in maps]


def raw_by_anchor(toy, maps):
    return [raw.reshape(1, 3, -1, *raw.shape[2:]).permute(0, 1, 3, 4, 2) for (raw,) in maps[::-1]]


def raw_yolox(toy, maps):
    return torch.cat([rows(torch.cat([box, sure.sigmoid(), scores.sigmoid()], 1)) for box, sure, scores in maps], 1)


def raw_picodet(toy, maps):
    return [rows(scores.sigmoid()) for _, scores in maps] + [rows(box) for box, _ in maps]


def raw_nanodet(toy, maps):
    return torch.cat([rows(torch.cat([scores.sigmoid(), box], 1)) for box, scores in maps], 1)


def with_extras(toy, maps):
    return torch.cat([channels_first(toy, maps), torch.cat([extra.flatten(2) for *_, extra in maps], 2)], 1)


def oriented(toy, maps):
    xyxy, scores = toy.decode(maps)
    angle = (torch.cat([rows(extra) for *_, extra in maps], 1).sigmoid() - 0.25) * torch.pi
    box = centred(xyxy)
    return torch.cat([box[..., :2] + torch.cat([angle.cos(), angle.sin()], -1), box[..., 2:], scores, angle], -1)


def post_processor(logits, boxes, size):
    return top_pairs(corners(boxes[..., :2], boxes[..., 2:]) * size.repeat(1, 2)[:, None], logits.sigmoid())


def one_table(logits, boxes):
    return torch.cat([boxes, logits.sigmoid()], -1)


STANDARD = toys.STANDARD_ANCHORS
CASES = {
    "yolov8": (lambda: toys.distances(7, channels_first), {"coding": "ltrb", "bins": 16, "iou": 0.7}),
    "one class": (lambda: toys.distances(1, channels_first), {"coding": "ltrb"}),
    "as many classes as box channels": (lambda: toys.distances(64, channels_first), {"coding": "ltrb"}),
    "four classes and four distances": (lambda: toys.distances(4, apart, bins=1), {"coding": "ltrb"}),
    "P2 to P6": (lambda: toys.distances(3, channels_first, strides=(4, 8, 16, 32, 64)), {"coding": "ltrb"}),
    "normalised": (lambda: toys.distances(3, normalised), {"coding": "ltrb"}),
    "yolov6": (lambda: toys.distances(3, with_a_column_of_ones, bins=17), {"bins": 17, "classes": 3}),
    "gfl": (lambda: toys.distances(3, apart, bins=8, offset=0), {"cell_offset": 0}),
    "best class only": (lambda: toys.distances(3, best_class), {"coding": "ltrb", "iou": 0.7}),
    "yolov10": (lambda: toys.distances(3, top_k_of_pairs), {"iou": None, "top_k": 20, "multi_label": True}),
    "top-k of boxes": (lambda: toys.distances(3, top_k_of_boxes, bins=1), {"iou": None, "multi_label": False}),
    "yolov8 with nms": (lambda: toys.distances(3, nms()), {"coding": "ltrb", "iou": 0.45}),
    "yolov5": (lambda: toys.anchored(2, with_objectness), {"coding": "yolov5", "iou": 0.6}),
    "yolov5 with one class": (lambda: toys.anchored(1, apart), {"coding": "yolov5"}),
    "yolov7 with nms": (lambda: toys.anchored(3, nms()), {"coding": "yolov5", "iou": 0.45}),
    "darknet": (lambda: toys.anchored(3, with_objectness, darknet=True), {"coding": "cxcywh", "classes": 3}),
    "darknet apart": (lambda: toys.anchored(3, apart, darknet=True), {"coding": "xyxy"}),
    "raw yolov5": (lambda: toys.anchored(3, raw_maps, STANDARD), {"coding": "yolov5"}),
    "raw yolov5 by anchor": (lambda: toys.anchored(43, raw_by_anchor, STANDARD), {"classes": 43}),
    "yolox": (lambda: toys.yolox(3, with_objectness), {"coding": "yolox", "iou": 0.65}),
    "raw yolox": (lambda: toys.yolox(4, raw_yolox), {"coding": "yolox"}),
    "raw yolov8": (lambda: toys.distances(80, raw_maps), {"bins": 16}),
    "raw picodet": (lambda: toys.distances(32, raw_picodet, bins=8), {"cell_offset": 0.5}),
    "raw nanodet": (lambda: toys.distances(3, raw_nanodet, bins=8, offset=0), {"cell_offset": 0}),
    "ssd": (lambda: toys.priors(3, apart_normalised), {"classes": 3, "iou": 0.5}),
    "ssd with y first": (lambda: toys.priors(5, y_first), {"classes": 5}),
    "ssd with nms": (lambda: toys.priors(5, nms(first_class=1)), {"classes": 5, "iou": 0.45}),
    "detr": (lambda: toys.Queries(6, lambda *raw: raw, softmax=True), {"background": "after", "multi_label": False}),
    "rf-detr": (lambda: toys.Queries(4, lambda *raw: raw[::-1]), {"activation": "sigmoid", "iou": None}),
    "rt-detr in one table": (lambda: toys.Queries(6, one_table), {"classes": 6, "iou": None}),
}


@pytest.mark.parametrize("case", CASES)
def test_head_is_read_as_the_model_reads_it(case, tmp_path):
    make, expected = CASES[case]
    toy = make()
    network = recognised(exported(toy), tmp_path, **UNIT_RGB).network
    assert {field: getattr(network.spec.head, field) for field in expected} == expected
    toys.assert_reads_like(network, toy)


def test_the_cut_graph_holds_no_decoding(tmp_path):
    model = recognised(exported(toys.distances(3, nms())), tmp_path).network.model
    assert {node.op_type for node in model.graph} <= {"Conv", "Tanh", "Identity"}


def test_a_size_input_and_its_post_processor_are_folded_away(tmp_path):
    toy = toys.Queries(6, post_processor)
    network = recognised(exported(toy, torch.tensor([[WIDTH, HEIGHT]]), free=[0]), tmp_path).network
    assert list(network.session.inputs) == ["images"]
    assert network.session.fixed_batch is None
    assert (network.spec.head.top_k, network.spec.head.multi_label, network.spec.head.iou) == (20, True, None)
    toys.assert_reads_like(network, toy)


def test_a_tensorrt_nms_plugin_is_cut_away_and_its_iou_kept(tmp_path):
    toy = toys.distances(3, apart)
    model = exported(toy)
    outputs = ["count", "boxes", "scores", "classes"]
    inputs = [output.name for output in model.graph.output]
    model.graph.node.append(
        onnx.helper.make_node("EfficientNMS_TRT", inputs, outputs, domain="TRT", iou_threshold=0.55)
    )
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    network = recognised(model, tmp_path).network
    assert (network.spec.head.coding, network.spec.head.iou) == ("ltrb", 0.55)
    toys.assert_reads_like(network, toy)


@pytest.mark.parametrize("extra", [3, 32, 51])
def test_channels_of_no_known_meaning_are_left_out_with_a_note(extra, tmp_path):
    toy = toys.distances(3, with_extras, extra=extra)
    result = recognised(exported(toy), tmp_path)
    assert any("Only its boxes are returned" in note for note in result.notes)
    toys.assert_reads_like(result.network, toy)


def test_anchors_that_are_not_in_the_file_are_marked_as_assumed(tmp_path):
    raw = recognised(exported(toys.anchored(3, raw_maps)), tmp_path)
    assert raw.network.spec.origins["anchors"] == "assumed"
    assert any("standard ones are assumed" in note for note in raw.notes)
    assert recognised(exported(toys.anchored(3, with_objectness)), tmp_path).network.spec.origins["anchors"] == "read"


UNKNOWN = {
    "boxes turned in an unknown way": lambda: toys.distances(3, oriented, extra=1),
    "raw oriented boxes": lambda: toys.distances(3, raw_maps, extra=1),
    "an angle apart": lambda: toys.priors(3, lambda toy, maps: (*toy.decode(maps), toy.decode(maps)[0][..., :1].sin())),
    "raw maps with too many levels for any anchors": lambda: toys.anchored(3, raw_maps, strides=(4, 8, 16, 32, 64)),
    "classes in another order": lambda: toys.distances(
        5,
        lambda toy, maps: torch.cat([top_k_of_pairs(toy, maps)[..., :5], 10 + top_k_of_pairs(toy, maps)[..., 5:]], -1),
    ),
    "a classifier": lambda: toys.distances(9, lambda toy, maps: maps[0][1].mean((2, 3)).softmax(1)),
    "a segmenter": lambda: toys.distances(1, lambda toy, maps: maps[0][1].sigmoid()),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_an_unknown_head_is_refused_with_what_was_seen(case, tmp_path):
    with pytest.raises(ModelError, match=r"not one that edgekit knows. Its outputs are '.*' \[1, .*recipe=.*decode="):
        recognised(exported(UNKNOWN[case]()), tmp_path, **UNIT_RGB)


GUESSED = {
    "raw distances of no known unit": lambda: toys.distances(3, raw_maps, bins=1),
    "raw offsets from unknown priors": lambda: toys.priors(3, raw_maps),
    "raw maps with too few levels for the standard anchors": lambda: toys.anchored(3, raw_maps, strides=(16, 32)),
}


@pytest.mark.parametrize("case", GUESSED)
def test_a_head_that_is_only_guessed_is_refused_without_frames(case, tmp_path):
    with pytest.raises(ModelError, match=r"nothing in the file confirms that\. Pass calib="):
        recognised(exported(GUESSED[case]()), tmp_path, **UNIT_RGB)


def test_a_model_that_pads_above_its_picture_is_refused(tmp_path):
    padded = torch.nn.Sequential(torch.nn.ZeroPad2d((0, 0, 32, 0)), toys.distances(3, apart))
    with pytest.raises(ModelError, match="pads its own input by 32 pixels"):
        recognised(exported(padded, example=torch.rand(1, 3, HEIGHT - 32, WIDTH)), tmp_path, **UNIT_RGB)


def test_raw_darknet_maps_are_not_taken_for_yolov5s(tmp_path):
    model = exported(toys.anchored(3, raw_maps, STANDARD, darknet=True))
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Tanh", "LeakyRelu")
    with pytest.raises(ModelError, match="look like a Darknet YOLO head, but nothing in the file confirms"):
        recognised(model, tmp_path, **UNIT_RGB)


def test_an_auxiliary_head_is_not_chosen_by_chance(tmp_path):
    def both(toy, maps):
        return [channels_first(toy, [level[at : at + 2] for level in maps]) for at in (0, 2)]

    toy = toys.Toy([[2] * 64, [-4] * 3] * 2, toys.distances(3, None).decode_level, both)
    with pytest.raises(ModelError, match="two detection heads"):
        recognised(exported(toy), tmp_path)


def test_a_dense_head_of_linear_layers_is_not_taken_for_queries(tmp_path):
    toy = toys.distances(3, apart, bins=1)
    mix = toys.nn.Linear(3, 3)
    toy.add_module("mix", mix)
    toy.ending = lambda toy, maps: (toy.decode(maps)[0], mix(toy.decode(maps)[1]).sigmoid())
    assert recognised(exported(toy), tmp_path, **UNIT_RGB).network.spec.head.iou == 0.5
