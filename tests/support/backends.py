"""Every way to run a bundle, so that one test covers them all."""

import numpy as np
import pytest

import edgekit
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.executor import TensorType
from edgekit.bundle import Bundle
from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline
from edgekit.runtime.loading import Loaded, cpu_graph
from tests.support.emulated_gpu import EmulatedGpu, HostExecutor

TORCH = pytest.param("torch", marks=pytest.mark.gpu)
TENSORRT = pytest.param("tensorrt", marks=pytest.mark.tensorrt)
ON_A_GPU = [TORCH, TENSORRT]
BACKENDS = ["cpu", "emulated", *ON_A_GPU]
GPUS = ["emulated", "emulated in reverse", pytest.param("real", marks=pytest.mark.gpu)]


def new_gpu(kind):
    return Gpu() if kind == "real" else EmulatedGpu(reverse="reverse" in kind)


def detector_on(backend, bundle, mapped=False, **options):
    if backend in ("cpu", "tensorrt"):
        return edgekit.Detector(bundle, device="cpu" if backend == "cpu" else "cuda", **options)
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    if backend == "emulated":
        gpu = EmulatedGpu()
        return detector_with(gpu, HostExecutor(gpu, bundle.read(cpu_graph(bundle).file)), bundle, mapped, **options)
    pytest.importorskip("torch")
    from tests.support.torch_executor import TorchExecutor

    graph = next(graph for graph in bundle.manifest.graphs if not graph.plugins)
    return detector_with(Gpu(), TorchExecutor(bundle.read(graph.file)), bundle, mapped, **options)


def detector_with(gpu, executor, bundle, mapped=False, **options):
    """The public Detector on the CUDA pipeline, with this executor in TensorRT's place."""

    class Substituted(edgekit.Detector):
        def _load(self, bundle, device):
            pipeline = CudaPipeline(gpu, lambda: executor, bundle.manifest.spec, self._options, self._decode, mapped)
            return Loaded("cuda", bundle.manifest.graphs[0], pipeline)

    detector = Substituted(bundle, **options)
    detector.gpu = gpu
    return detector


class FixedExecutor:
    """No network at all: the outputs are given, with their batch axis, and are written once."""

    capturable = True

    def __init__(self, gpu, spec, outputs, input_type=np.float32):
        self._gpu, self._values = gpu, {name: np.ascontiguousarray(tensor) for name, tensor in outputs.items()}
        self.inputs = {recipe.input: TensorType(recipe.shape, np.dtype(input_type)) for recipe in spec.recipes}
        self.outputs = {name: TensorType(tensor.shape[1:], tensor.dtype) for name, tensor in outputs.items()}
        self.fixed_batch = spec.batch

    def bind(self, batch, pointers):
        self.pointers = pointers
        for name, tensor in self._values.items():
            self._gpu.copy(pointers[name], tensor.ctypes.data, tensor.nbytes)
        return lambda stream: None


def assert_same(found, expected, pixels=1e-3, score=1e-5):
    assert (len(found), found.truncated) == (len(expected), expected.truncated)
    np.testing.assert_array_equal(found.class_id, expected.class_id)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=score, rtol=0)
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=pixels, rtol=1e-5)
