"""Layers are found in other people's exports, and what only looks like one is left alone."""

import numpy as np
import onnx
import onnxsim
import pytest

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.layers import fusion, variants

torch = pytest.importorskip("torch")

from tests.layers import foreign  # noqa: E402

SHAPE = (8, 12, 21)


def fused(module, batches=(1, 3), simplify=True, **options):
    """What was found, and the operators that remain, once both variants of the result have matched PyTorch."""
    model = foreign.exported(
        module, torch.randn(2 if len(batches) > 1 else batches[0], *SHAPE), free_batch=len(batches) > 1, **options
    )
    model, found = fusion.fuse(graphs.from_proto(onnxsim.simplify(model)[0] if simplify else model))
    for variant in (variants.attach_bodies(variants.with_plugins(model)), variants.without_plugins(model)):
        onnx.checker.check_model(graphs.serialize(variant), full_check=True)
        session = Session(graphs.serialize(variant))
        for x in (torch.randn(batch, *SHAPE) for batch in batches):
            expected = module(x)
            actual = session.run(dict.fromkeys(session.inputs, x.numpy())).values()
            for ours, theirs in zip(actual, expected if isinstance(expected, tuple) else [expected], strict=True):
                np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    return found, [node.op_type for node in model.graph]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "options", [{}, {"batches": (1,)}, {"simplify": False}, {"opset": 20, "dynamo": True}], ids=str
)
@pytest.mark.parametrize(
    ("name", "make"),
    [("DySample", foreign.Upsampler), ("DeformableAttention", foreign.Attention)],
    ids=lambda x: str(x)[:8],
)
def test_sampling_chain_becomes_one_node(name, make, options):
    found, operators = fused(make(8), **options)
    assert found == [name]
    assert "GridSample" not in operators


def test_dysample_is_found_with_any_scale_and_groups():
    assert fused(foreign.Upsampler(8, scale=3, groups=1))[0] == ["DySample"]


@pytest.mark.parametrize(
    "module",
    [
        foreign.Upsampler(8, mode="nearest"),
        foreign.Upsampler(8, bend=lambda grid: grid * 1.001),
        foreign.Upsampler(8, bend=lambda grid: grid.flip(1)),
        foreign.Upsampler(8, bend=lambda grid: grid.clamp(-50, 50)),
    ],
    ids=["nearest", "stretched", "swapped", "clamped"],
)
def test_what_only_resembles_dysample_is_left_alone(module):
    assert fused(module)[0] == []


@pytest.mark.parametrize(
    ("settings", "options", "label"),
    [
        ({}, {}, "AffineSample"),
        ({"align_corners": True, "padding_mode": "border"}, {"batches": (1,)}, "AffineSample"),
        ({}, {"dynamo": True}, "AffineSample"),
        ({"size": (5, 9)}, {}, "AffineGrid as standard operators"),
        ({"padding_mode": "reflection", "align_corners": True}, {}, "AffineGrid as standard operators"),
    ],
    ids=str,
)
def test_no_affine_grid_is_left(settings, options, label):
    found, operators = fused(foreign.Warp(8, **settings), opset=20, **options)
    assert found == [label]
    assert "AffineGrid" not in operators


@pytest.mark.parametrize("opset", [18, 20])
def test_real_transforms_become_layers_with_no_reordering_around_them(opset):
    found, operators = fused(foreign.FourierUnit(8), opset=opset, dynamo=True)
    assert found == ["RealFft2"] * 3 + ["InverseRealFft2"] * 3
    assert not {"DFT", "Transpose", "Concat"} & set(operators)


def test_other_transforms_become_matrix_products():
    found, operators = fused(foreign.OtherTransforms(), opset=18, dynamo=True)
    assert found == ["DFT as a matrix product"] * 6
    assert "DFT" not in operators


def test_a_graph_with_nothing_to_find_is_returned_as_it_is():
    model = graphs.from_proto(foreign.exported(torch.nn.Conv2d(8, 2, 1), torch.randn(1, *SHAPE)))
    assert fusion.fuse(model)[0] is variants.with_plugins(model) is variants.without_plugins(model) is model
