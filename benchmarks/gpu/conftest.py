import functools

import cv2
import pytest

import edgekit
from edgekit.backends.tensorrt.library import installed_module, load_tensorrt
from edgekit.device import find_gpu


@pytest.fixture(autouse=True, scope="package")
def gpu_model(machine):
    if not (found := find_gpu()):
        pytest.skip("no NVIDIA GPU")
    machine["GPU"] = str(found)


@pytest.fixture(params=["torch", "tensorrt"], scope="package")
def executor(request):
    """The executor's name, and a function that loads an ONNX graph's bytes into one."""
    if request.param == "torch":
        pytest.importorskip("torch")
        from tests.support.torch_executor import TorchExecutor

        return "PyTorch", TorchExecutor
    if not installed_module():
        pytest.skip("no TensorRT")
    from edgekit.backends.cuda.gpu import Gpu
    from edgekit.backends.tensorrt.builder import build_plan
    from edgekit.backends.tensorrt.execution import TensorRTExecutor

    plan_of = functools.cache(build_plan)

    def load(model):
        gpu = Gpu()
        loaded = TensorRTExecutor(gpu, plan_of(model))
        gpu.synchronize()  # it will run on another stream
        return loaded

    return load_tensorrt().name, load


@pytest.fixture(scope="package")
def yolov8n(data, tmp_path_factory):
    """An FP16 bundle, by the frame size that it is fitted to."""

    @functools.cache
    def bundle(frame):
        output = tmp_path_factory.mktemp("gpu") / "yolov8n.edgekit"
        return edgekit.convert(data / "models/yolov8n.onnx", output, frame=frame, build=False)

    return bundle


@pytest.fixture(scope="package")
def photos(data):
    """32 photographs at 1080p: 200 MB, so that no frame is still in the processor's cache when its turn comes."""
    images = (cv2.imread(str(path)) for path in sorted((data / "coco/val").glob("*.jpg")))
    wide = (image for image in images if image.shape[1] > 1.3 * image.shape[0])
    crops = [image[: image.shape[1] * 9 // 16] for image, _ in zip(wide, range(32), strict=False)]
    return [cv2.resize(crop, (1920, 1080), interpolation=cv2.INTER_CUBIC) for crop in crops]
