"""What machine this is."""

from edgekit.device.jetson import is_jetson
from edgekit.device.machine import GpuModel, available_memory, find_gpu

__all__ = ["GpuModel", "available_memory", "find_gpu", "is_jetson"]
