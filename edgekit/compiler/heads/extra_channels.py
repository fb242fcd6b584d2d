"""Proposing masks, keypoints or an angle for the channels that a head's boxes and scores leave over."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from edgekit.bundle import Extras, Head, Level, Span
from edgekit.compiler.heads.decode_trace import DecodeTrace
from edgekit.compiler.heads.family import tensors_of
from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.extras import Survivors, angles_of, corners_of, keypoints_of

_ANGLES = (Extras("angle", 1, gain=math.pi, offset=-math.pi / 4, sigmoid=True), Extras("angle", 1))
_KEYPOINT_CODINGS = ((2.0, 0.0), (1.0, 0.5), (1.0, 0.0))  # gain and offset: YOLOv8's, YOLO26's and YuNet's


def oriented_heads(trace: DecodeTrace, head: Head) -> Iterator[Head]:
    """Yield the head with each known coding of an angle, if it leaves one channel over."""
    if head.coding == "ltrb" and all(level.stride[0] == level.stride[1] for level in head.levels):
        for channels, levels in _spare_channels(trace, head):
            yield from (replace(head, levels=levels, extras=extras) for extras in _ANGLES if channels == 1)


def mask_and_keypoint_heads(trace: DecodeTrace, head: Head) -> Iterator[Head]:
    """Yield the head with masks, and with each known coding of keypoints, where its spare channels fit them."""
    for channels, levels in _spare_channels(trace, head):
        prototypes = [name for name in trace.outputs if _holds_prototypes(trace, head, name, channels)]
        if len(prototypes) == 1:
            yield replace(head, levels=levels, extras=Extras("masks", channels, prototypes[0]))
        for visibility in (True, False):
            for gain, offset in _KEYPOINT_CODINGS if channels % (2 + visibility) == 0 else ():
                yield replace(head, levels=levels, extras=Extras("keypoints", channels, "", visibility, gain, offset))


def decode_as_exported(head: Head, level: Level, cell: int, xyxy: Floats, channels: Floats) -> tuple[Floats, Floats]:
    """Return a cell's box and extra values as an exported graph gives them: an oriented box unrotated, in its place."""
    assert head.extras
    alone = replace(head, levels=(level,))
    survivor = Survivors(np.array([cell]), xyxy[None], channels[None])
    if head.oriented:
        centre, half = corners_of(alone, survivor)[0].mean(axis=0), (xyxy[2:] - xyxy[:2]) / 2
        return np.concatenate([centre - half, centre + half]), angles_of(alone, survivor)
    if head.extras.kind == "keypoints":
        return xyxy, keypoints_of(alone, survivor)[0, :, : head.extras.point_channels].ravel()
    return xyxy, channels


def _spare_channels(trace: DecodeTrace, head: Head) -> Iterator[tuple[int, tuple[Level, ...]]]:
    """Yield a count of spare channels, and levels that read them from another map or after each anchor's classes."""
    first, read = head.levels[0], tensors_of(head)
    anchors = Counter(level.scores.output for level in head.levels)[first.scores.output]
    if first.objectness and first.box.output == first.scores.output:
        if (channels := trace.values[first.box.output].shape[1] // anchors - 5 - head.classes) > 0:
            after = (replace(level.scores, channel=level.scores.channel + head.classes) for level in head.levels)
            yield channels, tuple(replace(level, extra=span) for level, span in zip(head.levels, after, strict=True))
        return
    listed = trace.sources_of([name for name in trace.outputs if name in trace.values and trace.values[name].ndim < 4])
    spare = [
        [name for name in listed if name not in read and trace.values[name].shape[2:] == (level.rows, level.columns)]
        for level in head.levels
    ]
    for maps in zip(*spare, strict=False):
        if len(widths := {trace.values[name].shape[1] for name in maps}) == 1:
            yield widths.pop(), tuple(replace(at, extra=Span(name)) for at, name in zip(head.levels, maps, strict=True))


def _holds_prototypes(trace: DecodeTrace, head: Head, name: str, channels: int) -> bool:
    """Tell whether an output has a channel for each mask coefficient, on a whole multiple of the finest grid."""
    value, finest = trace.values.get(name), head.levels[0]
    if value is None or value.dtype != np.float32 or set(trace.sources_of([name])).intersection(tensors_of(head)):
        return False
    times = value.shape[-1] // finest.columns if value.ndim == 4 else 0
    return value.shape == (trace.batch, channels, times * finest.rows, times * finest.columns)
