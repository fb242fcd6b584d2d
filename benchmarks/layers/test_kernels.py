"""Each plugin in FP16, enqueued through its adapter, beside its PyTorch form, eager and compiled.

Every contender is captured in a CUDA graph that repeats it, so none pays for Python, and all find their inputs in the
cache. With no GPU, `EDGEKIT_DRY_RUN=1` goes through the same steps on the CPU with tiny inputs, and records nothing.
"""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.harness import Row, alternate
from tests.layers import builds, cases
from tests.layers.calls import torch_function
from tests.layers.driver import Job

torch = pytest.importorskip("torch")

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
REPEATS = 100  # in one graph, which makes its launch and the wait for it about 0.1 us a call

pytestmark = pytest.mark.skipif(not (ON_GPU or os.environ.get("EDGEKIT_DRY_RUN")), reason="no NVIDIA GPU")


def _attention(batch, channels, height, width):
    return cases.attention(batch, 300, 8, channels // 8, [(height // step, width // step, 4) for step in (1, 2, 4)])


def _dysample(batch, channels, height, width):
    return cases.dysample(batch, channels // 4, height, width, reach=0.5)


def _spectrum(*shape):
    """A real map's, the only kind for which cuFFT, and so PyTorch, has a defined result."""
    spectrum = cases.REFERENCES["RealFft2"](*cases.real_fft2(*shape).inputs, power=0.5)
    return replace(cases.inverse_real_fft2(*shape), inputs=(spectrum,))


_affine = partial(cases.affine_sample, reach=0.05)
_scan = partial(cases.scan_2d, states=16)

# What it is, how to make it, channels, height, width, and the least ratio to the faster PyTorch form.
SIZES = [
    ("DySample, DCI-Net P5", _dysample, 512, 20, 20, 2),
    ("DySample, DCI-Net P4", _dysample, 512, 40, 40, 2),
    ("AffineSample, MADENet stride 8", _affine, 512, 64, 80, 2),
    ("AffineSample, MADENet stride 32", _affine, 2048, 16, 20, 2),
    ("DeformableAttention, RT-DETR", _attention, 256, 80, 80, 2),
    ("RealFft2, STNet", cases.real_fft2, 512, 16, 16, 2),
    ("InverseRealFft2, STNet", _spectrum, 512, 16, 16, 2),
    ("RealFft2, cuFFT", cases.real_fft2, 64, 128, 128, None),
    ("InverseRealFft2, cuFFT", _spectrum, 64, 128, 128, None),
    ("SelectiveScan2d, DS MYOLO P3", _scan, 128, 80, 80, 2),
    ("SelectiveScan2d, DS MYOLO P5", _scan, 512, 20, 20, 2),
]


def parallel_scan_2d(u, delta, a, b, c, skip, bias):
    """The scan as torch.compile takes it best: the module's Python loops would be unrolled."""
    from torch._higher_order_ops import associative_scan

    from edgekit.layers.scan import in_scan_order, sum_directions

    x, step, b, c = map(in_scan_order, (u.repeat(1, 4, 1, 1), delta, b, c))
    step = torch.nn.functional.softplus(step + bias.view(4, -1, 1))
    effects = (step[:, :, :, None] * a.view(4, -1, a.shape[1], 1)).exp(), (step * x)[:, :, :, None] * b[:, :, None]
    _, states = associative_scan(
        lambda first, then: (first[0] * then[0], first[1] * then[0] + then[1]),
        effects,
        dim=4,
        combine_mode="pointwise" if ON_GPU else "generic",
    )
    y = (states * c[:, :, None]).sum(3) + skip.view(4, -1, 1) * x
    return sum_directions(y.flatten(1, 2), *u.shape[2:]).to(u.dtype)


def plain_inverse_fft2(spectrum):
    """Without the module's extra care for filtered spectra, which would slow it."""
    return torch.fft.irfft2(torch.complex(*spectrum.float().chunk(2, dim=1)), norm="ortho").to(spectrum.dtype)


def plugin_form(case, inputs):
    headers = builds.first_headers()
    job = Job(case, builds.harness(headers), (builds.plugins if ON_GPU else builds.plugins_on_cpu)(headers))
    output = inputs[0].new_empty(job.shape)
    workspace = torch.empty(job.workspace, dtype=torch.uint8, device=DEVICE)

    def run():
        stream = torch.cuda.current_stream().cuda_stream if ON_GPU else 0
        job.enqueue([x.data_ptr() for x in inputs], output.data_ptr(), workspace.data_ptr(), stream)
        return output

    return run


def timed(run, repeats=REPEATS):
    """The time of one call of `run`, which has been warmed up."""
    if not ON_GPU:
        return alternate({"run": run}, blocks=1, calls=1, warmup=0, pause=0)["run"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            run()

    def replay():
        graph.replay()
        torch.cuda.synchronize()

    return alternate({"run": replay}, blocks=1, calls=30, warmup=3, pause=0, per=repeats)["run"]


@pytest.fixture(scope="module")
def bandwidth(machine):
    """Bytes a second that a copy, far larger than the cache, reads and writes."""
    source, target = torch.zeros((2, 2**28 if ON_GPU else 64), dtype=torch.uint8, device=DEVICE)
    rate = 2 * source.nbytes / timed(lambda: target.copy_(source), 10).median
    machine["GPU"] = torch.cuda.get_device_name() if ON_GPU else "none"
    machine["Memory bandwidth"] = f"{rate / 1e9:.0f} GB/s, measured; a floor is inputs plus output at that rate"
    return rate


def prepared(make, batch, *size):
    case = make(batch, *(size if ON_GPU else (8, 4, 8))).typed(np.float16)
    inputs = [torch.from_numpy(x).to(DEVICE) for x in case.inputs]
    return case, inputs, plugin_form(case, inputs)


def floor_row(label, ours, tensors, bandwidth):
    floor = sum(tensor.nbytes for tensor in tensors) / bandwidth
    return Row(label, ours.median * 1e6, "us", ours.p99 * 1e6, "bandwidth floor", floor * 1e6)


def error(actual, expected):
    return float((actual.float() - expected).square().mean().sqrt() / expected.std())


every_size = pytest.mark.parametrize("size", SIZES, ids=lambda size: size[0])


@every_size
@torch.no_grad()
def test_plugin_against_pytorch(size, bandwidth, record):
    name, make, *shape, target = size
    case, inputs, plugin = prepared(make, 1, *shape)
    eager = plain_inverse_fft2 if case.name == "InverseRealFft2" else torch_function(case)
    is_scan = case.name == "SelectiveScan2d"
    torch.compiler.reset()
    compiled = torch.compile(
        parallel_scan_2d if is_scan else eager, dynamic=False, backend="inductor" if ON_GPU else "eager"
    )
    peers = {"eager": partial(eager, *inputs), "torch.compile": partial(compiled, *inputs)}

    expected = eager(*(x.float() for x in inputs))
    assert error(plugin(), expected) < 1e-3
    for peer in peers.values():
        assert error(peer(), expected) < 0.1  # their sampling positions are halves

    ours = timed(plugin)
    theirs = {peer: timed(run, 3 if is_scan else REPEATS).median for peer, run in peers.items()}
    label = f"{name}, {'x'.join(map(str, shape))}"
    rows = [
        Row(label, ours.median * 1e6, "us", ours.p99 * 1e6, peer, time * 1e6, target) for peer, time in theirs.items()
    ]
    rows.append(floor_row(label, ours, [*inputs, plugin()], bandwidth))
    if ON_GPU:
        record(*rows)


@every_size
def test_plugin_on_a_full_gpu(size, bandwidth, record):
    """One image leaves most of a large GPU idle. Eight load each multiprocessor about as one loads Orin's."""
    name, make, *shape, _ = size
    _, inputs, plugin = prepared(make, 8, *shape)
    output = plugin()
    assert output.isfinite().all()
    row = floor_row(f"{name}, batch 8", timed(plugin, 20), [*inputs, output], bandwidth)
    if ON_GPU:
        record(row)
