"""One image's raw outputs to its detections."""

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec
from edgekit.errors import InputError
from edgekit.tasks.detection.decode import Candidates, Indices, decode, decode_with_cells, not_finite, pick
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.extras import corners_of, gather, with_extras
from edgekit.tasks.detection.nms import suppress
from edgekit.tasks.task import CallOptions, DecodeFunction, FrameSize


def postprocess(
    outputs: Tensors,
    spec: ModelSpec,
    options: CallOptions,
    frame_size: FrameSize | None = None,
    custom_decode: DecodeFunction | None = None,
) -> Detections:
    """Return one image's detections, from its outputs without their batch axis.

    With a frame's size, boxes are in its pixels and clipped to it; otherwise they are in the network's.
    """
    options = options.for_head(spec.head)
    candidates, cells = find_candidates(outputs, spec, options, custom_decode)
    if not np.isfinite(candidates.xyxy).all():
        raise not_finite()
    corners = None
    if cells is not None and spec.head and spec.head.oriented:
        corners = corners_of(spec.head, gather(outputs, spec, cells, candidates.xyxy))
    # One more than the limit shows whether anything was cut.
    survivors = suppress(candidates, options.iou, options.max_det + 1, corners, options.class_agnostic)
    kept = survivors[: options.max_det]
    xyxy = candidates.xyxy[kept]
    if frame_size:
        left, top, width, height = spec.recipes[0].place(*frame_size)
        xyxy -= np.array((left, top) * 2, np.float32)
        xyxy *= np.array((frame_size[0] / width, frame_size[1] / height) * 2, np.float32)
        xyxy.clip(0, np.array(frame_size * 2, np.float32), out=xyxy)
    truncated = len(survivors) > len(kept)
    found = Detections(xyxy, candidates.confidence[kept], candidates.class_id[kept], spec.names, truncated)
    if cells is None:
        return found
    return with_extras(found, gather(outputs, spec, cells[kept], candidates.xyxy[kept]), spec, frame_size)


def find_candidates(
    outputs: Tensors, spec: ModelSpec, options: CallOptions, custom_decode: DecodeFunction | None
) -> tuple[Candidates, Indices | None]:
    """Return one image's boxes before NMS and, where the head's extras are to be read, each one's cell."""
    if not custom_decode:
        head = spec.head
        assert head, "a model with no head needs a decode function"
        return decode_with_cells(outputs, head, options) if head.extras else (decode(outputs, head, options), None)
    boxes, scores = (np.asarray(array, np.float32) for array in custom_decode(outputs))
    classes = len(spec.names)
    if boxes.shape != (len(scores), 4) or scores.shape != (len(boxes), classes):
        raise InputError(
            f"The decode function gave boxes of shape {boxes.shape} and scores of shape {scores.shape}."
            f" Return (N, 4) corners and (N, {classes}) scores."
        )
    rows, class_id, confidence = pick(scores, options)
    return Candidates(boxes[rows], confidence, class_id), None
