"""A resize is checked without the user's frames, and a faulty one is never published."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import edgekit
from edgekit import graphs, sample
from edgekit.compiler.passes import frame
from edgekit.errors import ModelError, VerificationError
from edgekit.tasks.detection.nms import iou
from tests.support.nets import FRAMES, detector, weights

WIDE, TALL = (1920, 1080), (540, 960)
BODIES = {
    "local": "y = Conv<pads=[1, 1, 1, 1]>(x, kernel)",
    "global": "pooled = GlobalAveragePool(x)\n gate = Sigmoid(pooled)\n y = Mul(x, gate)",
}


def toy(body):
    return detector(BODIES[body], size=(128, 128), kernel=weights(8, 8, 3, 3))


def with_weights(network, change, count=None):
    """`change` is applied to the first `count` Convs' weights."""
    model = graphs.edit(network.model)
    for node in [node for node in model.graph if node.op_type == "Conv"][:count]:
        node.inputs[1].const_value = ir.tensor(change(graphs.constant(node.inputs[1])), name=node.inputs[1].name)
    return replace(network, model=graphs.finish(model))


def with_shifted_cells(network):
    """Each level's cells are read one place further on, as after a wrong Reshape or Slice."""
    shifted = replace(network)
    vars(shifted)["run"] = lambda one: {name: np.roll(tensor, 1, -1) for name, tensor in network.run(one).items()}
    return shifted


def with_head(network, names=None, **changes):
    return replace(network, spec=network.spec.with_head(replace(network.spec.head, **changes), names))


FAULTS = {
    "zeroed weights": lambda network: with_weights(network, np.zeros_like),
    "a scaled constant": lambda network: with_weights(network, lambda values: values * np.float32(1.5), 1),
    "shifted cells": with_shifted_cells,
    "a shifted grid": lambda network: with_head(network, cell_offset=network.spec.head.cell_offset + 1),
    "NaN": lambda network: with_weights(network, lambda values: values * np.float32("nan"), 1),
}


@pytest.mark.parametrize("size", [WIDE, TALL])
@pytest.mark.parametrize("body", BODIES)
def test_a_right_resize_passes_with_no_frames(body, size):
    before = toy(body)
    after = frame.fit_frame(before, size)
    assert after.spec.recipes[0].shape != before.spec.recipes[0].shape
    frame.check_fitted(before, after, [])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("size", [WIDE, TALL])
@pytest.mark.parametrize("body", BODIES)
def test_a_faulty_resize_fails_with_no_frames(body, size, fault):
    before = toy(body)
    with pytest.raises(VerificationError, match="the smaller input explains"):
        frame.check_fitted(before, FAULTS[fault](frame.fit_frame(before, size)), [])


def test_outputs_that_ignore_the_picture_check_nothing():
    blind = with_weights(toy("local"), np.zeros_like)
    with pytest.raises(VerificationError, match="cannot be checked"):
        frame.check_fitted(blind, frame.fit_frame(blind, WIDE), [])


def test_without_a_grid_only_frames_with_objects_can_check_a_resize():
    def decode(outputs):
        middle = 4 * outputs["scores"].shape[1]
        return [[40, middle - 20, 80, middle + 20]], [[score, 0, 0]]

    before = toy("local")
    pair = [
        replace(one, spec=one.spec.with_head(None), decode=decode) for one in (before, frame.fit_frame(before, WIDE))
    ]
    for score, samples in ((0.9, []), (0.1, FRAMES), (0.9, FRAMES[:1])):  # noqa: B007  decode reads it
        with pytest.raises(VerificationError, match="cannot be checked"):
            frame.check_fitted(*pair, samples)
    score = 0.9
    frame.check_fitted(*pair, FRAMES)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The sample model, and a copy of any size that ends at its raw head."""
    model = onnx.load(sample.MODEL)
    heads = [node.input[0] for node in model.graph.node if node.op_type == "Reshape"][:3]
    free = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(["images"], heads)
    del free.graph.value_info[:]
    for value in (*free.graph.input, *free.graph.output):
        for axis in (2, 3):
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}_{axis}"
    free.metadata_props.extend(model.metadata_props)
    onnx.save(free, path := tmp_path_factory.mktemp("free") / "free.onnx")
    return {"fit_frame": sample.MODEL, "export_at_fitted_size": path}


@pytest.mark.parametrize(
    ("route", "fault"),
    [
        ("fit_frame", "zeroed weights"),
        ("fit_frame", "a scaled constant"),
        ("export_at_fitted_size", "zeroed weights"),
        ("export_at_fitted_size", None),
    ],
)
def test_convert_drops_a_faulty_resize_and_says_why(route, fault, sources, tmp_path, monkeypatch, caplog):
    resize = getattr(frame, route)
    if fault:
        monkeypatch.setattr(frame, route, lambda *args, **more: FAULTS[fault](resize(*args, **more)))
    spec = edgekit.convert(sources[route], tmp_path / "b", "fp32", frame=WIDE, size=320, build=False).manifest.spec
    assert (spec.recipes[0].height, spec.frame) == ((320, None) if fault else (192, WIDE))
    assert ("the smaller input explains" in caplog.text) == bool(fault)


@pytest.mark.parametrize("size", [(128, 64), (192, 128), (128, 256)])
@pytest.mark.parametrize("body", BODIES)
def test_a_side_may_shrink_or_grow_and_a_fault_still_shows(body, size):
    before = toy(body)
    after = frame.resize(before, size)
    frame.check_fitted(before, after, [])
    for fault in FAULTS.values():
        with pytest.raises(VerificationError, match="the smaller input explains"):
            frame.check_fitted(before, fault(after), [])


@pytest.mark.usefixtures("simplifier_in_process")
def test_a_fixed_export_takes_a_size_and_then_a_frame(scenes, tmp_path):
    bundle = edgekit.convert(sample.MODEL, tmp_path / "b", "fp32", scenes, WIDE, size=448, build=False)
    assert bundle.manifest.spec.recipes[0].shape == (3, 256, 448)
    scene = sample.scene(7)
    with edgekit.Detector(bundle.path, device="cpu") as running:
        assert (iou(scene.xyxy[:, None], running(scene.image).xyxy[None]).max(axis=1) > 0.7).all()


@pytest.mark.usefixtures("simplifier_in_process")
@pytest.mark.parametrize(
    ("size", "fault", "cause"), [(300, None, "multiples of its largest stride"), (256, "zeroed weights", "explains")]
)
def test_a_size_that_cannot_be_had_is_refused(size, fault, cause, tmp_path, monkeypatch):
    resize = frame.resize
    if fault:
        monkeypatch.setattr(frame, "resize", lambda *args, **more: FAULTS[fault](resize(*args, **more)))
    with pytest.raises(ModelError, match=f"takes only 320x320 and cannot be resized: .*{cause}"):
        edgekit.convert(sample.MODEL, tmp_path / "b", "fp32", size=size, build=False)
