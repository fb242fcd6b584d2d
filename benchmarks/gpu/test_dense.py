"""A Segmenter's and an Enhancer's work outside the network, beside the same steps in PyTorch."""

import numpy as np
import pytest

from edgekit.backends.cuda.gpu import Gpu
from edgekit.bundle import DenseOutput, Map, ModelSpec, Recipe
from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline
from edgekit.runtime.frames import describe
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions
from tests.support.backends import FixedExecutor

torch = pytest.importorskip("torch")

CASES = {
    "19 classes at stride 8, to the host": (
        Map("out", "classes", 19, 36, 64),
        lambda planes: planes.argmax(0).byte().cpu(),
    ),
    "a soft mask, to the host": (
        Map("out", "mask", 1, 288, 512, logits=True),
        lambda planes: planes[0].sigmoid().cpu(),
    ),
    "an image, left on the GPU": (
        Map("out", "image", 3, 288, 512, gain=(255,) * 3, bias=(0,) * 3, rgb=True),
        lambda planes: (planes.flip(0) * 255).clamp(0, 255).round().byte().permute(1, 2, 0).contiguous(),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_resizing_back_to_1080p(compare, case):
    """Ours is a whole call on a frame in device memory, so it also holds the pre-processing."""
    (one, finish), gpu = CASES[case], Gpu()
    spec = ModelSpec((Recipe("image", 512, 288),), DenseOutput((one,)))
    tensor = np.random.default_rng(0).random((1, one.channels, one.height, one.width), np.float32)
    pipeline = CudaPipeline(gpu, lambda: FixedExecutor(gpu, spec, {"out": tensor}), task_for(spec), CallOptions())
    batch = [[describe(pipeline.adopt(torch.zeros((1080, 1920, 3), dtype=torch.uint8, device="cuda")))]]
    on_gpu = torch.from_numpy(tensor).cuda()

    def ours():
        return pipeline.run(batch, CallOptions())[0]["out"]

    def in_pytorch():
        result = finish(torch.nn.functional.interpolate(on_gpu, (1080, 1920), mode="bilinear")[0])
        torch.cuda.synchronize()
        return result

    assert (torch.from_dlpack(ours()).cpu().float() - in_pytorch().cpu().float()).abs().mean() < 0.01
    compare(f"Resizing to 1080p: {case}", {"edgekit": ours, "PyTorch": in_pytorch}, calls=30, warmup=3, pause=0.02)
