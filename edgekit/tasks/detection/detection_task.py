"""The detection task: decoding, NMS and extras, on the CPU or as kernels."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import DetectionOutput
from edgekit.compare.comparator import Comparator
from edgekit.tasks.detection.decode import THRESHOLD_INPUT, raw_threshold
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.task import CallOptions, CudaStage, FrameSize, GpuBuffers, Task

if TYPE_CHECKING:
    from edgekit.backends.cuda.gpu import Gpu


class DetectionTask(Task[Detections]):
    """Gives `Detections`, decoded by the spec's head or by the user's decode function."""

    tag, runner = DetectionOutput.task, "Detector"

    @property
    def comparator(self) -> Comparator[Any, Any]:
        """The comparator of detections."""
        from edgekit.tasks.detection.detection_comparator import DetectionComparator

        return DetectionComparator(self.spec, self.decode)

    def postprocess(self, outputs: Tensors, options: CallOptions, frame_size: FrameSize | None = None) -> Detections:
        """Decode the outputs, run NMS and map the boxes back to the frame."""
        return postprocess(outputs, self.spec, options, frame_size, self.decode)

    def cuda_stage(self, gpu: "Gpu", buffers: GpuBuffers, options: CallOptions) -> CudaStage[Detections] | None:
        """Build the decode and NMS kernels' stage, unless the decoding is the user's, which runs on the CPU."""
        from edgekit.tasks.detection.cuda_detection import DetectionStage

        return None if self.decode or not self.spec.head else DetectionStage(gpu, self.spec, buffers, options)

    def optional_inputs(self, options: CallOptions) -> dict[str, Any]:
        """Return the score threshold, below which a CPU graph computes no boxes."""
        if self.decode or not self.spec.head:
            return {}
        return {THRESHOLD_INPUT: np.array(raw_threshold(self.spec.head, options.conf), np.float32)}

    def describe(self) -> Iterator[tuple[str, str]]:
        """Yield the head's family, its number of classes and its extras."""
        head, count = self.spec.head, len(self.spec.names)
        extras = f", {head.extras}" if head and head.extras else ""
        yield "Head", f"{head.family if head else 'your decode function'}, {count} class{'es' * (count != 1)}{extras}"
