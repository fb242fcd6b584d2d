"""What `Detector.watch` and `Detector.health` give."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray

from edgekit.tasks.detection.detections import Detections
from edgekit.video.pictures import Picture

State = Literal["connecting", "live", "down", "ended", "failed", "stopped"]


@dataclass(eq=False)
class Event:
    """A frame with its detections, or an outage. An outage has neither, so it never passes for an empty scene."""

    camera: str
    detections: Detections | None = None
    age: float = 0.0  # seconds from the frame's arrival to this event
    number: int | None = None  # from 0. Dropped frames count, so a gap shows them
    outage: str | None = None  # the reason
    picture: Picture | None = field(default=None, repr=False)  # the frame as it was decoded, and its time

    @cached_property
    def frame(self) -> NDArray[Any] | None:
        """BGR. It is converted only if it is read."""
        return self.picture.to_bgr() if self.picture else None


@dataclass(frozen=True)
class CameraHealth:
    state: State
    reason: str | None  # why it is down or has failed
    size: tuple[int, int] | None  # of the last frame: width and height
    fps: float  # decoded lately; 0 unless it is live
    frames: int  # decoded, of which `dropped` were replaced by a newer one
    dropped: int
    total: int | None  # a file's frames, as its header lists them
    outages: int
    failures: int  # attempts that came to an end, whether or not they gave frames
    seconds_since_frame: float | None
    seconds_since_detection: float | None


@dataclass(frozen=True)
class Health:
    """`dataclasses.asdict` makes it JSON."""

    ok: bool  # the detector works, and every source is live or was read to its end
    error: str | None  # why the detector does not work
    cameras: dict[str, CameraHealth]

    def __bool__(self) -> bool:
        return self.ok
