"""The segmentation and enhancement tasks, which resize dense outputs back to the frame."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import DenseOutput, ImageOutput, Map, Recipe
from edgekit.compare.comparator import Comparator
from edgekit.tasks.dense.maps import Maps
from edgekit.tasks.detection.decode import Floats, not_finite, sigmoid
from edgekit.tasks.detection.masks import resampled
from edgekit.tasks.task import CallOptions, CudaStage, FrameSize, GpuBuffers, Region, Result, Task

if TYPE_CHECKING:
    from edgekit.backends.cuda.gpu import Gpu


class DenseTask(Task[Result]):
    """Resizes each of the spec's maps to the frame. A subclass makes its result from the arrays."""

    @property
    def maps(self) -> tuple[Map, ...]:
        """The dense outputs."""
        return cast(DenseOutput, self.spec.output).maps

    @property
    def comparator(self) -> Comparator[Any, Any]:
        """The comparator of these maps."""
        from edgekit.tasks.dense.map_comparator import MapComparator

        return MapComparator(self.spec, self.maps)

    @abstractmethod
    def result_from(self, arrays: Sequence[NDArray[Any]]) -> Result:
        """Make the result from an array for each map."""

    def postprocess(self, outputs: Tensors, options: CallOptions, frame_size: FrameSize | None = None) -> Result:
        """Cut the letterbox padding from each map, and resize it to the frame."""
        recipe = self.spec.recipes[0]
        return self.blend([outputs], [(0, 0, *(frame_size or (recipe.width, recipe.height)))])

    def blend(self, outputs: Sequence[Tensors], regions: Sequence[Region]) -> Result:
        """Make one result from the raw outputs of regions that cover a frame, row by row."""
        return self.result_from(resize_maps(self.maps, self.spec.recipes[0], outputs, regions))

    def cuda_stage(self, gpu: "Gpu", buffers: GpuBuffers, options: CallOptions) -> CudaStage[Result]:
        """Build the resizing kernel's stage."""
        from edgekit.tasks.dense.cuda_resizing import ResizingStage

        return ResizingStage(gpu, self.maps, self.spec.recipes[0], buffers, self.result_from)

    def describe(self) -> Iterator[tuple[str, str]]:
        """Yield the task, and each map's kind and size."""
        yield from super().describe()
        for one in self.maps:
            held = (" as logits" if one.logits else " as probabilities") * (one.kind in ("mask", "classes"))
            yield "Output", f"{one.output}: {one.kind}{held}, {one.channels} of {one.width}x{one.height}"


class SegmentationTask(DenseTask[Maps]):
    """Gives `Maps`: class maps, soft masks and other values for every pixel."""

    tag, runner = DenseOutput.task, "Segmenter"

    def result_from(self, arrays: Sequence[NDArray[Any]]) -> Maps:
        """Name the arrays after their outputs."""
        return Maps(self.maps, arrays, self.spec.names)


class EnhancementTask(DenseTask[NDArray[Any]]):
    """Gives an image, which the CUDA stage leaves on the GPU as a CuPy array."""

    tag, runner = ImageOutput.task, "Enhancer"

    def result_from(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Return the only map, which is the image."""
        return arrays[0]


def resize_maps(
    maps: Sequence[Map], recipe: Recipe, runs: Sequence[Tensors], regions: Sequence[Region]
) -> list[NDArray[Any]]:
    """Return a frame-sized array for each map, from the outputs on regions that cover the frame, row by row."""
    width, height = regions[-1][0] + regions[-1][2], regions[-1][1] + regions[-1][3]
    arrays = []
    for one in maps:
        tensors = [one.planes(outputs[one.output]) for outputs in runs]
        if not all(np.isfinite(tensor).all() for tensor in tensors):
            raise not_finite()
        shape, dtype = one.result(width, height)
        planes: Iterator[Floats]
        if len(runs) == 1:
            planes = (_resized(plane, one, recipe, width, height) for plane in tensors[0])
        else:
            planes = _blended(tensors, one, recipe, regions, (height, width))
        arrays.append(_map_from_planes(one, planes, np.zeros(shape, dtype)))
    return arrays


def _map_from_planes(one: Map, planes: Iterator[Floats], out: NDArray[Any]) -> NDArray[Any]:
    """Fill `out` a plane at a time, so that memory does not grow with the number of classes."""
    if one.kind == "classes":
        best = next(planes)
        for class_id, plane in enumerate(planes, 1):
            np.putmask(out, plane > best, class_id)
            np.maximum(best, plane, out=best)
    elif one.kind == "image":
        channels = np.atleast_3d(out).transpose(2, 0, 1)[:: -1 if one.rgb else 1]
        for channel, plane, gain, bias in zip(channels, planes, one.gain, one.bias, strict=True):
            channel[...] = np.rint((plane * np.float32(gain) + np.float32(bias)).clip(0, 255))
    else:
        for channel, plane in zip(out.reshape(-1, *out.shape[-2:]), planes, strict=True):
            channel[...] = sigmoid(plane.clip(-80, None)) if one.logits else plane
    return out


def _blended(
    tensors: Sequence[Floats], one: Map, recipe: Recipe, regions: Sequence[Region], shape: tuple[int, int]
) -> Iterator[Floats]:
    """Yield each channel at the frame's size. A tile's weight falls linearly towards its edges, where it sees least."""
    sizes = {(width, height) for _, _, width, height in regions}
    weights = {(width, height): np.outer(_tent(height), _tent(width)) for width, height in sizes}
    total = np.zeros(shape, np.float32)
    for x, y, width, height in regions:
        total[y : y + height, x : x + width] += weights[width, height]
    for channel in range(one.channels):
        plane = np.zeros(shape, np.float32)
        for tensor, (x, y, width, height) in zip(tensors, regions, strict=True):
            tile = _resized(tensor[channel], one, recipe, width, height)
            plane[y : y + height, x : x + width] += tile * weights[width, height]
        plane /= total
        yield plane


def _tent(length: int) -> Floats:
    return np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1)).astype(np.float32)


def _resized(plane: Floats, one: Map, recipe: Recipe, width: int, height: int) -> Floats:
    """Resize the part of a plane that the frame filled. Cells that lie wholly in the padding are never read."""
    placed = recipe.place(width, height)
    width, height = width * one.enlargement, height * one.enlargement
    columns, x = _sample_positions(placed.left, placed.width, one.width, recipe.width, width)
    rows, y = _sample_positions(placed.top, placed.height, one.height, recipe.height, height)
    picture = plane[rows, columns].astype(np.float32)
    if picture.size * recipe.width * recipe.height == plane.size * placed.width * placed.height:
        return np.asarray(cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR), np.float32)
    return resampled(resampled(picture.T, x).T, y)  # the picture's edge cuts through cells


def _sample_positions(start: int, length: int, cells: int, side: int, pixels: int) -> tuple[slice, NDArray[Any]]:
    """Return the cells that the picture touches, and where among them each pixel's centre lies."""
    first, end = start * cells // side, -(-(start + length) * cells // side)
    return slice(first, end), (start + (np.arange(pixels) + 0.5) * length / pixels) * cells / side - 0.5 - first
