"""What an application needs around its detections: regions, tracks, places and sizes on the ground, and memory."""

from edgekit.runtime.tiling import Tiling
from edgekit.scene.fisheye import FisheyeCamera, Lens
from edgekit.scene.ground import Ground, Homography, Pose, Scale
from edgekit.scene.memory_map import MemoryMap
from edgekit.scene.region import Region
from edgekit.scene.tracking import Tracker, from_supervision, to_supervision

__all__ = [
    "FisheyeCamera",
    "Ground",
    "Homography",
    "Lens",
    "MemoryMap",
    "Pose",
    "Region",
    "Scale",
    "Tiling",
    "Tracker",
    "from_supervision",
    "to_supervision",
]
