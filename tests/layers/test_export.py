"""edgekit.export: modules that no plain exporter takes, and a check on inputs that were not traced."""

import ast
import itertools
import json

import numpy as np
import onnx
import pytest

import edgekit
from edgekit import graphs, layers
from edgekit.backends.onnx_runtime import Session
from edgekit.errors import InputError, ModelError, VerificationError
from edgekit.layers import variants
from tests.layers import cases

torch = pytest.importorskip("torch")
nn = torch.nn


def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    """As mamba_ssm's is on a machine with no GPU."""
    raise RuntimeError("Expected u.is_cuda() to be true")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def run(path, *inputs):
    session = Session(path.read_bytes())
    return list(session.run(dict(zip(session.inputs, map(np.asarray, inputs), strict=True))).values())


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.scan, self.warp = layers.DySample(8), layers.SelectiveScan2d(8, 4), layers.AffineSample()
        self.fft, self.inverse = layers.RealFft2(), layers.InverseRealFft2()
        self.attend = layers.DeformableAttention(8, 2, (2, 3))
        nn.init.normal_(self.up.offset.weight)

    def forward(self, x, theta):
        cells = torch.cat([x.flatten(2), x[..., :3, :4].flatten(2)], 2).mT
        attended = self.attend(cells[:, :5], cells[:, :5, :2].sigmoid(), cells, [(12, 20), (3, 4)])
        return self.up(x), self.scan(x), self.warp(x, theta), self.inverse(self.fft(x).relu(), 20), attended


def test_each_module_is_one_node_and_matches_pytorch_at_any_batch(tmp_path):
    module, example = EveryLayer().train(), {"x": torch.randn(1, 8, 12, 20), "theta": torch.randn(1, 2, 3)}
    recipe, names = [{"color": "bgr"}, {"fit": "stretch"}], ["it's", "ü"]
    path = edgekit.export(module, example, tmp_path / "new" / "model.onnx", recipe=recipe, names=names)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert sorted(node.op_type for node in graphs.from_proto(model).graph if variants.is_layer(node)) == sorted(
        layers.__all__
    )
    assert [tensor.name for tensor in model.graph.input] == ["x", "theta"]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["edgekit.recipe"]) == recipe
    assert ast.literal_eval(metadata["names"]) == dict(enumerate(names))
    assert __file__.encode() not in path.read_bytes()
    assert module.training
    for batch in (1, 3):
        inputs = torch.randn(batch, 8, 12, 20), torch.randn(batch, 2, 3)
        for ours, theirs in zip(run(path, *inputs), module(*inputs), strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)


def test_every_parameter_of_every_module_gets_a_gradient():
    module, theta = EveryLayer(), torch.randn(2, 2, 3, requires_grad=True)
    sum(output.square().sum() for output in module(torch.randn(2, 8, 12, 20), theta)).backward()
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for tensor in [theta, *module.parameters()])


def test_an_untrained_dysample_is_bilinear_upsampling():
    module, x = layers.DySample(4, scale=3, groups=2), torch.randn(1, 4, 5, 6)
    nn.init.zeros_(module.offset.weight)
    torch.testing.assert_close(module(x), nn.functional.interpolate(x, scale_factor=3, mode="bilinear"))


class Mamba(nn.Module):
    def __init__(self, a, skip, bias):
        super().__init__()
        self.a, self.skip, self.bias = (nn.Parameter(torch.from_numpy(array)) for array in (a, skip, bias))

    def forward(self, u, delta, b, c):
        return selective_scan_fn(u, delta, self.a, b, c, self.skip, None, self.bias, delta_softplus=True)


@pytest.mark.parametrize("decay", [1e-4, 100.0], ids=["weak", "strong"])
def test_selective_scan_fn_of_6400_steps_is_one_node_that_is_right_on_new_inputs(decay):
    case = cases.scan(1, 1, 6400, decay=decay)
    u, delta, a, b, c, skip, bias = case.inputs
    path = edgekit.export(Mamba(a, skip, bias), [torch.from_numpy(x) for x in (u, delta, b, c)])
    assert operators(path) == ["SelectiveScan"]
    assert path.stat().st_size < 20_000
    for seed in (1, 2):
        u, delta, _, b, c, _, _ = cases.scan(1, 1, 6400, seed=seed).inputs
        cases.Case(case.name, (u, delta, a, b, c, skip, bias), case.attributes).check(*run(path, u, delta, b, c))
    with pytest.raises(RuntimeError, match="is_cuda"):
        Mamba(a, skip, bias)(*[None] * 4)


@pytest.mark.parametrize("imported", [True, False], ids=["held by the module", "its import failed"])
def test_a_gated_selective_scan_fn_is_replaced(imported, monkeypatch):
    class Held(nn.Module):
        def __init__(self):
            super().__init__()
            self.scan = imported and selective_scan_fn

        def forward(self, u, b):
            return (self.scan or selective_scan_fn)(u, u.abs(), -torch.ones(2, 3), b, b, z=u)

    if not imported:
        monkeypatch.delitem(globals(), "selective_scan_fn")
    u, b = np.random.default_rng(0).normal(size=(2, 1, 3, 9))
    path = edgekit.export(Held(), (torch.rand(1, 2, 9), torch.rand(1, 3, 9)))
    u, zeros = u[:, :2], np.zeros(2)
    y = cases.REFERENCES["SelectiveScan"](u, np.abs(u), -np.ones((2, 3)), b[:, None], b[:, None], zeros, zeros, 0)
    np.testing.assert_allclose(*run(path, u, b), y * u / (1 + np.exp(-u)), atol=1e-5)


@pytest.mark.parametrize("size", [(20, 20), (15, 23)])
def test_torch_fft_calls_become_layers_in_every_norm(size):
    norms, gains = ("backward", "ortho", "forward"), np.random.default_rng(0).random((size[0], size[1] // 2 + 1))

    def filters(fft, x, gains):
        spectra = [fft.rfft2(x, norm=norm) for norm in norms]
        maps = [fft.irfft2(one * gains, s=size, norm=norm) for one, norm in zip(spectra, norms, strict=True)]
        return [*(spectrum.imag for spectrum in spectra), *maps]

    weights = torch.from_numpy(gains).float()
    path = edgekit.export(Function(lambda x: filters(torch.fft, x, weights)), torch.rand(1, 2, *size))
    assert (operators(path).count("RealFft2"), operators(path).count("InverseRealFft2")) == (3, 3)
    x = np.random.default_rng(1).normal(size=(2, 2, *size))
    for ours, theirs in zip(run(path, x), filters(np.fft, x, gains), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_transforms_over_other_axes_and_sizes_match_numpy():
    def transforms(fft, x, axes):
        spectrum = fft.rfftn(x, s=(8, 5), **{axes: (1, 2)})
        return spectrum.real, fft.irfft2(spectrum, **{axes: (1, 2)}), fft.rfft2(x[:, 0]).imag

    path = edgekit.export(Function(lambda x: transforms(torch.fft, x, "dim")), torch.rand(1, 6, 7, 3))
    assert "DFT" not in operators(path)
    x = np.random.default_rng(1).normal(size=(2, 6, 7, 3))
    for ours, theirs in zip(run(path, x), transforms(np.fft, x, "axes"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_module_written_for_one_image_keeps_that_batch():
    path = edgekit.export(Function(lambda x: x.view(1, 12) * 2), torch.zeros(1, 3, 4))
    assert Session(path.read_bytes()).fixed_batch == 1


def test_rows_that_tie_in_a_top_k_may_come_in_any_order():
    def best_rows(x):
        order = (x[..., 0] > 0.5).float().topk(x.shape[1]).indices
        return x.gather(1, order[..., None].expand_as(x))

    assert "TopK" in operators(edgekit.export(Function(best_rows), torch.rand(1, 200, 4)))


def test_a_top_k_does_not_excuse_the_order_of_another_output():
    calls = itertools.count()
    with pytest.raises(VerificationError, match="differs from PyTorch"):
        edgekit.export(Function(lambda x: (x.topk(2).values, x.roll(next(calls), 1))), torch.rand(1, 50))


def test_named_examples_in_another_order_than_forwards_are_refused():
    class TwoCameras(nn.Module):
        def forward(self, rgb, thermal):
            return rgb - thermal

    with pytest.raises(InputError, match=r"forward takes \['rgb', 'thermal'\]"):
        edgekit.export(TwoCameras(), {"thermal": torch.rand(1, 4), "rgb": torch.rand(1, 4)})


def test_a_value_frozen_by_tracing_is_caught_and_the_old_file_is_kept(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    random = np.random.default_rng(0)
    with pytest.raises(VerificationError, match="differs from PyTorch"):
        edgekit.export(Function(lambda x: x + random.random()), torch.zeros(1, 4), path)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("module", "example", "options", "error", "message"),
    [
        (Function(lambda x: x if x.sum() > 0 else -x), torch.ones(1, 4), {}, ModelError, "Function cannot be exported"),
        (nn.Linear(3, 2), torch.ones(1, 4), {}, ModelError, "Linear does not run on the example"),
        (Function(lambda x: (x + 1) / 0), torch.ones(1, 4), {}, VerificationError, "cannot be checked"),
        (nn.ReLU(), np.ones((1, 4)), {}, InputError, "example tensors"),
        ("model.pt", torch.ones(1, 4), {}, InputError, "torch.nn.Module"),
        (nn.ReLU(), torch.ones(1, 4), {"recipe": {"colour": "rgb"}}, InputError, "no field colour"),
        (nn.ReLU(), torch.ones(1, 4), {"recipe": {"color": "RGB"}}, InputError, "RGB"),
        (nn.ReLU(), torch.ones(1, 4), {"recipe": [{}, {}]}, InputError, "2 recipes for 1 inputs"),
        (nn.ReLU(), torch.ones(1, 4), {"names": "cat"}, InputError, "names"),
    ],
)
def test_what_cannot_be_exported_gets_one_message(module, example, options, error, message, capfd):
    with pytest.raises(error, match=message):
        edgekit.export(module, example, **options)
    assert capfd.readouterr() == ("", "")
