"""What edgekit's CUDA path is timed against."""

import os
from types import SimpleNamespace

import cv2
import onnx
import pytest
import torch
import torchvision
from torch.nn import functional

from edgekit.backends.cuda.gpu import Gpu


def whole_graph_in_half(path):
    """The exported network as Ultralytics' `half=True` gives it to TensorRT: decode inside, all of it FP16."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(path), op_block_list=[]))
    model.topological_sort()
    return model.model.SerializeToString()


class GraphedNetwork:
    """An executor between torch tensors, replayed as a CUDA graph, so that the peer's network is as quick as can be."""

    def __init__(self, executor):
        self.input, self.output = (
            torch.zeros((1, *next(iter(side.values())).shape), dtype=torch.half, device="cuda")
            for side in (executor.inputs, executor.outputs)
        )
        pointers = {
            next(iter(executor.inputs)): self.input.data_ptr(),
            next(iter(executor.outputs)): self.output.data_ptr(),
        }
        torch.cuda.synchronize()
        self._gpu, self._enqueue = Gpu(), executor.bind(1, pointers)
        self._enqueue(self._gpu.stream)
        self._gpu.synchronize()
        self._graph = self._gpu.capture(lambda: self._enqueue(self._gpu.stream))

    def __call__(self, tensor):
        self.input.copy_(tensor)
        self._gpu.wait_for(torch.cuda.current_stream().cuda_stream)
        self._graph()
        self._gpu.synchronize()
        return self.output


def ultralytics_around(network, names):
    """Ultralytics' own pre- and post-processing, without its loader, logging and timers. Boxes end on the host."""
    os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true")
    detect = pytest.importorskip("ultralytics.models.yolo.detect")
    cv2.setNumThreads(-1)  # importing it turned the threads off, for the whole process
    predictor = detect.DetectionPredictor(overrides={"conf": 0.25, "iou": 0.7, "save": False, "verbose": False})
    predictor.model = SimpleNamespace(fp16=True, stride=32, format="engine", names=dict(enumerate(names)))
    predictor.device, predictor.imgsz, predictor.batch = torch.device("cuda"), (640, 640), (["frame"],)

    @torch.inference_mode()
    def call(frame):
        tensor = predictor.preprocess([frame])
        return predictor.postprocess(network(tensor), tensor, [frame])[0].boxes.data.cpu()

    return call


class TunedTorch:
    """1080p on the GPU in few launches: buffers made once, half precision, threshold before boxes, one read-back."""

    def __init__(self):
        self._input = torch.full((1, 3, 640, 640), 114 / 255, dtype=torch.half, device="cuda")
        self._picture = self._input[:, :, 140:500]
        half = {"dtype": torch.half, "device": "cuda"}
        self._to_rgb = torch.tensor([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]], **half) / 255
        self._black = self._to_rgb @ torch.tensor([[-16], [-128], [-128]], **half)
        corners = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]
        self._to_corners = 3 * torch.tensor(corners, device="cuda")
        self._shift = torch.tensor([0.0, -420, 0, -420], device="cuda")

    @torch.inference_mode()
    def __call__(self, frame, color, predictions):
        if color == "bgr":
            torch.mul(_resized(frame).flip(1), 1 / 255, out=self._picture)
        else:
            yuv = torch.cat([_resized(frame[:1080, :, None]), _resized(frame[1080:].view(540, 960, 2))], dim=1)
            rgb = torch.addmm(self._black, self._to_rgb, yuv.reshape(3, -1))
            torch.clamp(rgb.view(1, 3, 360, 640), 0, 1, out=self._picture)
        scores, classes = predictions[0, 4:].max(dim=0)
        cells = (scores > 0.25).nonzero()[:, 0]
        boxes = torch.addmm(self._shift, predictions[0, :4, cells].T.float(), self._to_corners)
        scores, classes = scores[cells].float(), classes[cells]
        kept = torchvision.ops.nms(torch.add(boxes, classes[:, None], alpha=4096), scores, 0.7)
        return torch.column_stack([boxes, scores, classes])[kept].cpu()


def _resized(pixels):
    return functional.interpolate(pixels.permute(2, 0, 1)[None].half(), (360, 640), mode="bilinear")
