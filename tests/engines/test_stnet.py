# ruff: noqa: E402
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.library import installed_module
from edgekit.layers import variants
from engines.catalogue import DESIGNS
from engines.deployment import to_onnx
from engines.networks.stnet import FastFourierBlock


def settled(module, *shape):
    """Random weights whose batch norms have seen data, so that deep layers still reach the output."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    module.requires_grad_(False)(torch.rand(4, *shape))
    return module.eval()


def fourier_block_in_numpy(block, x):
    """In float64, with the transforms written as sums."""

    def pointwise(conv, x):
        return np.einsum("oi,nihw->nohw", conv.weight[..., 0, 0].double(), x)

    def conv_norm_relu(layers, x):
        conv, norm, _ = layers
        mean, variance, gain, bias = (
            values.double().numpy()[:, None, None]
            for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        )
        return np.maximum((pointwise(conv, x) - mean) / np.sqrt(variance + norm.eps) * gain + bias, 0)

    height, width = x.shape[2:]
    bins = np.arange(width // 2 + 1)
    down = np.exp(-2j * np.pi * np.outer(np.arange(height), np.arange(height)) / height) / np.sqrt(height)
    across = np.exp(-2j * np.pi * np.outer(np.arange(width), bins) / width) / np.sqrt(width)
    x = conv_norm_relu(block.enter, x)
    spectrum = down @ x @ across
    real, imaginary = np.split(conv_norm_relu(block.filter, np.concatenate([spectrum.real, spectrum.imag], 1)), 2, 1)
    with_mirror_image = np.where(2 * bins % width, 2, 1)
    restored = (down.conj() @ ((real + 1j * imaginary) * with_mirror_image) @ across.conj().T).real
    return pointwise(block.leave, x + restored) + block.leave.bias.numpy()[:, None, None]


@given(st.integers(1, 3), st.integers(1, 6), st.integers(2, 23), st.integers(2, 23))
def test_the_fourier_block_matches_a_float64_reference(batch, channels, height, width):
    torch.manual_seed(0)
    block, x = settled(FastFourierBlock(channels), channels, height, width), torch.rand(batch, channels, height, width)
    np.testing.assert_allclose(block(x), fourier_block_in_numpy(block, x.double().numpy()), atol=1e-4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    design = DESIGNS["stnet-reduced"]
    torch.manual_seed(0)
    model = settled(design.build(1), *design.recipes[0].shape)
    path = to_onnx(model, design, None, tmp_path_factory.mktemp("stnet") / "stnet.onnx")
    return model, graphs.parse(path.read_bytes())


def test_stnet_exports_with_its_fourier_block_at_work(exported):
    model, graph = exported
    assert [node.op_type for node in graph.graph if variants.is_layer(node)] == ["RealFft2", "InverseRealFft2"]
    images = torch.rand(2, 3, 96, 160)
    logits = Session(graphs.serialize(variants.without_plugins(graph))).run({"images": images.numpy()})["logits"]
    assert logits.shape == (2, 1, 96, 160)
    np.testing.assert_allclose(logits, model(images), atol=1e-4)
    with model.fourier.restore.register_forward_hook(lambda *call: call[-1] * 0):
        assert np.abs(logits - model(images).numpy()).max() > 1e-2


@pytest.mark.skipif(not installed_module(), reason="no TensorRT or TensorRT-RTX")
def test_tensorrt_builds_stnet_from_the_standard_op_bodies(exported):
    assert build_plan(graphs.serialize(variants.without_plugins(exported[1])))
