"""The resizing kernel and the NumPy code against each other, and against a plain float64 resize."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgekit.bundle import DenseOutput, Map, ModelSpec, Recipe
from edgekit.errors import InferenceError
from edgekit.runtime.cuda.cuda_pipeline import CudaPipeline
from edgekit.runtime.frames import describe
from edgekit.tasks.dense.dense_tasks import resize_maps
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions
from tests.support.backends import GPUS, FixedExecutor, new_gpu
from tests.support.task_toys import on_host

MAPS = {
    "classes": Map("out", "classes", 5, 16, 24),
    "many classes, channels last": Map("out", "classes", 300, 4, 6, channels_last=True),
    "masks": Map("out", "mask", 2, 8, 12, logits=True),
    "values": Map("out", "values", 1, 32, 48),
    "enlarged image": Map("out", "image", 3, 64, 96, gain=(50, 60, 70), bias=(90, 128, 9), rgb=True, enlargement=2),
    "grey image": Map("out", "image", 1, 32, 48, gain=(60,), bias=(128,)),
}


def through_the_kernel(kind, spec, tensor, sizes):
    gpu = new_gpu(kind)
    pipeline = CudaPipeline(gpu, lambda: FixedExecutor(gpu, spec, {"out": tensor}), task_for(spec), CallOptions())
    frames = [[describe(np.zeros((height, width), np.uint8))] for width, height in sizes]
    return [on_host(maps["out"]) for maps in pipeline.run(frames, CallOptions())]


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize(("one", "dtype"), list(zip(MAPS.values(), ("f2", "f4") * 3, strict=True)), ids=MAPS)
def test_the_kernel_gives_what_numpy_gives(kind, one, dtype):
    spec, sizes = ModelSpec((Recipe("image", 48, 32),), DenseOutput((one,)), batch=2), [(37, 11), (9, 30)]
    if kind == "real":
        sizes = [(1920, 1080), (301, 777)] if one.channels < 10 else [(301, 99), (9, 600)]
    shape = (one.height, one.width, one.channels) if one.channels_last else (one.channels, one.height, one.width)
    tensor = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    for found, row, size in zip(through_the_kernel(kind, spec, tensor, sizes), tensor, sizes, strict=True):
        (expected,) = resize_maps(spec.output.maps, spec.recipes[0], [{"out": row}], [(0, 0, *size)])
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype) == one.result(*size)
        if one.kind == "classes":
            assert (found != expected).mean() < 1e-4  # ties that rounding settles
        else:
            np.testing.assert_allclose(found.astype(float), expected, atol=1 if one.kind == "image" else 2e-4, rtol=0)


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_values_that_are_not_numbers_raise(kind, poison):
    spec, tensor = (
        ModelSpec((Recipe("image", 48, 32),), DenseOutput((MAPS["classes"],))),
        np.zeros((1, 5, 16, 24), "f4"),
    )
    tensor[0, 3, 8, 8] = poison
    with pytest.raises(InferenceError, match="NaN"):
        through_the_kernel(kind, spec, tensor, [(24, 16)])
    with pytest.raises(InferenceError, match="NaN"):
        resize_maps(spec.output.maps, spec.recipes[0], [{"out": tensor[0]}], [(0, 0, 24, 16)])


@settings(max_examples=60)
@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([1, 2, 8]),
    st.sampled_from(["letterbox", "letterbox-top-left", "stretch"]),
)
def test_each_pixel_gets_the_value_at_its_own_place(width, height, stride, fit):
    """A map that holds its own cells' coordinates."""
    recipe, one = (
        Recipe("image", 48, 32, fit),
        replace(MAPS["values"], channels=2, height=32 // stride, width=48 // stride),
    )
    places = (np.indices((one.height, one.width)) + 0.5) * stride
    (found,) = resize_maps([one], recipe, [{"out": places}], [(0, 0, width, height)])
    placed = recipe.place(width, height)
    for along, start, length in ((found[0, :, 0], placed.top, placed.height), (found[1, 0], placed.left, placed.width)):
        centres = start + (np.arange(len(along)) + 0.5) * length / len(along)
        ends = (start // stride + 0.5) * stride, ((start + length - 1) // stride + 0.5) * stride
        np.testing.assert_allclose(along, centres.clip(*ends), atol=1e-3)
