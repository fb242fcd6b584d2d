"""What masks, keypoints and oriented boxes add to a call. The network is left out, and its outputs are given."""

import numpy as np
import pytest

import edgekit
from edgekit.backends.cuda.gpu import Gpu
from edgekit.backends.onnx_runtime import Session
from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline
from edgekit.runtime.frames import describe
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions
from tests.support.backends import FixedExecutor
from tests.support.shapes import assert_same_shapes, boxes_only, first_image, random_extras

CALLS = {"blocks": 5, "calls": 100, "warmup": 10, "pause": 0.02}


def contenders(spec, outputs, frame, options):
    """Whole calls with the extras and without them, and the same outputs' decoding and NMS in NumPy."""

    def on_gpu(spec):
        gpu = Gpu()
        pipeline = CudaPipeline(gpu, lambda: FixedExecutor(gpu, spec, outputs), task_for(spec), options, mapped=True)
        return lambda: pipeline.run([[describe(frame)]], options)[0]

    def on_cpu():
        return postprocess(first_image(outputs), spec, options, frame.shape[1::-1])

    calls = {"edgekit": on_gpu(spec), "boxes only": on_gpu(boxes_only(spec)), "NumPy, with no frame": on_cpu}
    assert_same_shapes(calls["edgekit"]()[:10], on_cpu()[:10], pixels=0.01)
    return calls


@pytest.mark.parametrize("name", ["yolo26n-seg", "yolo11n-pose"])
def test_a_real_models_outputs(compare, data, photos, tmp_path, name):
    bundle = edgekit.convert(data / f"models/{name}.onnx", tmp_path / name, "fp32", frame=(1920, 1080), build=False)
    spec, session = bundle.manifest.spec, Session(bundle.read("model.onnx"))
    runs = [(session.run(feed_of([photo], spec.recipes)), photo) for photo in photos[:8]]
    outputs, photo = max(runs, key=lambda run: len(postprocess(first_image(run[0]), spec, CallOptions())))
    calls = contenders(spec, outputs, photo, CallOptions())
    compare(f"Outside the network, {name}, 1080p, {len(calls['edgekit']())} objects", calls, **CALLS)


@pytest.mark.parametrize("conf", [0.7, 0.25])
def test_rotated_nms(compare, conf):
    spec, outputs = random_extras(np.random.default_rng(0), "angle", strides=(2, 4), reach=4, bias=-1)
    count = len(postprocess(first_image(outputs), spec, CallOptions(conf, max_det=10_000, suppress=False)))
    calls = contenders(spec, outputs, np.zeros((96, 128), np.uint8), CallOptions(conf))
    compare(f"Decode and rotated NMS, {count:,} candidates, best 300", calls, **CALLS | {"calls": 10, "warmup": 2})
