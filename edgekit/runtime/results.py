"""A network's outputs to what a call returns, whatever the task."""

from typing import Any

from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec
from edgekit.runtime.frames import Frame
from edgekit.tasks.dense.resizing import resize_maps
from edgekit.tasks.detection.postprocess import DecodeFunction, postprocess
from edgekit.tasks.task import CallOptions


def result_of(
    outputs: Tensors, spec: ModelSpec, options: CallOptions, frame: Frame, decode: DecodeFunction | None
) -> Any:
    if options.raw:
        return outputs
    if spec.maps:
        return resize_maps(spec, [outputs], [(0, 0, frame.width, frame.height)])
    return postprocess(outputs, spec, options, (frame.width, frame.height), decode)
