"""The segmentation and enhancement tasks, which resize dense outputs back to the frame."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import DenseOutput, ImageOutput, Map
from edgekit.compare.comparator import Comparator
from edgekit.tasks.dense.maps import Maps
from edgekit.tasks.dense.resizing import resize_maps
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
