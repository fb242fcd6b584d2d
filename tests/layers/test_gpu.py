"""The shipped library on a GPU: each plugin is enqueued through the adapter, inside a captured graph."""

import numpy as np
import pytest

from tests.layers import builds, cases
from tests.layers.calls import torch_function
from tests.layers.driver import Job, PluginError

pytestmark = pytest.mark.gpu

LARGER = [
    cases.dysample(1, 700, 12, 16),
    cases.attention(1, 300, 8, 32, [(40, 40, 4), (20, 20, 4), (10, 10, 4)]),
    cases.real_fft2(2, 3, 67, 131),
    cases.inverse_real_fft2(2, 3, 67, 131),
    cases.inverse_real_fft2(1, 2, 128, 128),
    cases.scan_2d(1, 2, 80, 80, states=16),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("case", cases.EVERY_KERNEL + LARGER, ids=repr)
def test_plugin_replays_from_a_captured_graph(case, dtype):
    import cupy

    case, headers = case.typed(dtype), builds.first_headers()
    try:
        job = Job(case, builds.harness(headers), builds.plugins(headers))
    except PluginError as error:
        if "built without it" in str(error):
            pytest.skip("cuFFT is not installed")
        raise

    # Outside CuPy's pool, so that compute-sanitizer knows where each buffer ends.
    with cupy.cuda.using_allocator(None), cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [cupy.zeros(x.shape, x.dtype) for x in case.inputs]
        output, workspace = cupy.empty(job.shape, job.dtype), cupy.empty(job.workspace, np.uint8)
        addresses = [x.data.ptr for x in inputs], output.data.ptr, workspace.data.ptr, stream.ptr
        job.enqueue(*addresses)  # the run that TensorRT needs before a capture
        stream.synchronize()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        try:
            job.enqueue(*addresses)
        finally:
            graph = stream.end_capture()

        # The data arrives after the capture, so only a replay can have made the result.
        for buffer, x in zip(inputs, case.inputs, strict=True):
            buffer.set(x, stream)
        results = []
        for _ in range(2):
            graph.launch(stream)
            results.append(output.get(stream))
        stream.synchronize()
    case.check(results[0])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("size", [(16, 16), (67, 131), (128, 128)])
def test_the_inverse_module_gives_on_a_gpu_what_it_exports(size):
    torch = pytest.importorskip("torch")
    case = cases.inverse_real_fft2(1, 64, *size)
    case.check(torch_function(case)(torch.from_numpy(case.inputs[0]).cuda()).cpu().numpy())
