"""One image's raw outputs to its detections."""

from typing import Any

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec
from edgekit.errors import InputError
from edgekit.tasks.detection.decode import Candidates, decode, decode_with_cells, not_finite, pick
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
    cells = corners = None
    if custom_decode:
        candidates = _custom_candidates(custom_decode(outputs), len(spec.names), options)
    elif spec.head and spec.head.extras:
        candidates, cells = decode_with_cells(outputs, spec.head, options)
    else:
        assert spec.head, "a model with no head needs a decode function"
        candidates = decode(outputs, spec.head, options)
    if not np.isfinite(candidates.xyxy).all():
        raise not_finite()
    if cells is not None and spec.head and spec.head.oriented:
        corners = corners_of(spec.head, gather(outputs, spec, cells, candidates.xyxy))
    # One more than the limit shows whether anything was cut.
    survivors = suppress(candidates, options.iou, options.max_det + 1, corners)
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


def _custom_candidates(decoded: tuple[Any, Any], classes: int, options: CallOptions) -> Candidates:
    boxes, scores = (np.asarray(array, np.float32) for array in decoded)
    if boxes.shape != (len(scores), 4) or scores.shape != (len(boxes), classes):
        raise InputError(
            f"The decode function gave boxes of shape {boxes.shape} and scores of shape {scores.shape}."
            f" Return (N, 4) corners and (N, {classes}) scores."
        )
    rows, class_id, confidence = pick(scores, options)
    return Candidates(boxes[rows], confidence, class_id)
