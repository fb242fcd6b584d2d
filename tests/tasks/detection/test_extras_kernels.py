"""The kernels against the NumPy path: on the CPU in both thread orders, and on a GPU where there is one."""

import numpy as np
import pytest

from edgekit.errors import InferenceError
from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline
from edgekit.runtime.frames import describe
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions
from tests.support.backends import GPUS, FixedExecutor, new_gpu
from tests.support.shapes import KINDS, assert_same_shapes, boxes_only, first_image, polygon_nms, random_extras

FRAMES = [describe(np.zeros(shape, np.uint8)) for shape in ((90, 200), (150, 70))]


@pytest.fixture(params=GPUS, scope="module")
def gpu(request):
    return new_gpu(request.param)


def pipeline_of(gpu, spec, outputs, options):
    return CudaPipeline(gpu, lambda: FixedExecutor(gpu, spec, outputs), task_for(spec), options)


def compared(gpu, spec, outputs, options):
    results = pipeline_of(gpu, spec, outputs, options).run([[frame] for frame in FRAMES[: spec.batch]], options)
    for index, (found, frame) in enumerate(zip(results, FRAMES, strict=False)):
        assert_same_shapes(found, postprocess(first_image(outputs, index), spec, options, (frame.width, frame.height)))
    return results[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [CallOptions(), CallOptions(0.1, max_det=7, multi_label=True), CallOptions(0.4, suppress=False, classes=(1,))],
)
def test_a_batch_gives_the_cpu_paths_results(gpu, kind, options):
    assert len(compared(gpu, *random_extras(np.random.default_rng(options.max_det), kind, batch=2), options)) > 2


@pytest.mark.parametrize("kind", ["masks", "keypoints", "angle"])
def test_an_empty_scene(gpu, kind):
    assert not compared(gpu, *random_extras(np.random.default_rng(0), kind), CallOptions(0.999))


def test_masks_that_cover_more_than_the_prototypes_meet_no_limit(gpu):
    spec, outputs = random_extras(np.random.default_rng(0), "masks", batch=2, reach=12)
    masks = compared(gpu, spec, outputs, CallOptions(0.1, suppress=False)).compact_mask
    assert sum(patch.logits.size for (patch,) in masks.patches) > 3 * outputs["prototypes"][0].size


@pytest.mark.parametrize("kind", ["masks", "raw angle"])
def test_boxes_outside_the_input_or_inside_out(gpu, kind):
    spec, outputs = random_extras(np.random.default_rng(1), kind, strides=(16,))
    table = outputs["level16"] if spec.head.levels[0].box.channels_last else outputs["level16"].swapaxes(1, 2)
    table[..., :4] = np.random.default_rng(1).choice([-30, -1.5, 0, 0.75, 30], table[..., :4].shape)
    assert len(compared(gpu, spec, outputs, CallOptions(0.05))) > 10


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.7])
def test_rotated_nms_of_several_chunks_equals_a_polygon_librarys(gpu, threshold):
    pytest.importorskip("shapely")
    spec, outputs = random_extras(np.random.default_rng(2), "angle", classes=4, strides=(4, 8), reach=4, bias=-1.3)
    options = CallOptions(0.25, threshold, max_det=4000, multi_label=True)
    every = postprocess(first_image(outputs), spec, options._replace(suppress=False), (200, 90))
    assert len(every) > 1024
    if threshold == 0.3:
        expected = every[polygon_nms(every.xyxyxyxy, every.confidence, every.class_id, threshold)]
        assert_same_shapes(compared(gpu, spec, outputs, options), expected)
    else:
        assert 4 < len(compared(gpu, spec, outputs, options)) < len(every)


@pytest.mark.parametrize(("kind", "output"), [("masks", "prototypes"), *((kind, "level8") for kind in KINDS)])
def test_nan_raises(gpu, kind, output):
    spec, outputs = random_extras(np.random.default_rng(0), kind)
    last = output != "prototypes" and spec.head.levels[0].extra.channels_last
    outputs[output].swapaxes(1, 2 if last else 1)[:, -1] = np.nan
    with pytest.raises(InferenceError, match="NaN"):
        pipeline_of(gpu, spec, outputs, CallOptions()).run([FRAMES[:1]], CallOptions())
    with pytest.raises(InferenceError, match="NaN"):
        postprocess(first_image(outputs), spec, CallOptions())


def test_results_own_their_memory(gpu):
    spec, outputs = random_extras(np.random.default_rng(0), "masks")
    pipeline = pipeline_of(gpu, spec, outputs, CallOptions())
    (found,) = pipeline.run([FRAMES[:1]], CallOptions())
    for _ in range(2):
        pipeline.run([FRAMES[1:]], CallOptions(classes=(1,)))
    assert_same_shapes(found, postprocess(first_image(outputs), spec, CallOptions(), (200, 90)))


@pytest.mark.parametrize("kind", ["masks", "keypoints", "angle"])
def test_only_a_head_with_extras_has_one_more_launch(kind, monkeypatch):
    gpu, launches = new_gpu("emulated"), []
    monkeypatch.setattr(gpu, "launch", lambda kernel, *_: launches.append(kernel))
    spec, outputs = random_extras(np.random.default_rng(0), kind)
    pipeline_of(gpu, boxes_only(spec), outputs, CallOptions())
    assert launches == ["fetch_arguments", "preprocess", "decode", "suppress"]
    pipeline_of(gpu, spec, outputs, CallOptions())
    assert (len(launches), launches[-1]) == (4 + 5, "gather_extras")
