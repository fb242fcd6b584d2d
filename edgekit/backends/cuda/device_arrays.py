"""Frames that are already in GPU memory: CuPy, torch and PyCUDA arrays, and anything with DLPack."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edgekit.backends.cuda.gpu import import_cupy
from edgekit.errors import InputError

_UINT8 = np.dtype(np.uint8)
_DEFAULT_STREAM = 0


class DeviceArray(NamedTuple):
    owner: Any  # keeps the memory alive
    address: int
    shape: tuple[int, ...]
    strides: Sequence[int]
    dtype: Any
    stream: int  # the one that may still be writing it


def device_array(frame: Any) -> DeviceArray:
    torch = sys.modules.get("torch")
    if torch and isinstance(frame, torch.Tensor):  # DLPack would cost as much as all of our kernels
        device, dtype = frame.get_device(), _UINT8 if frame.dtype is torch.uint8 else frame.dtype
        stream = torch.cuda.current_stream(device).cuda_stream
        array = DeviceArray(frame, frame.data_ptr(), tuple(frame.shape), frame.stride(), dtype, stream)
    elif hasattr(frame, "__dlpack__"):
        cupy = import_cupy()
        # Importing makes CuPy's current stream wait for the array's writer.
        view = frame if isinstance(frame, cupy.ndarray) else cupy.from_dlpack(frame)
        device, stream = view.data.device_id, cupy.cuda.get_current_stream().ptr
        array = DeviceArray(view, view.data.ptr, view.shape, view.strides, view.dtype, stream)
    else:
        return _from_interface(frame, frame.__cuda_array_interface__)
    if device:
        raise InputError(f"The frame is on GPU {device}, and edgekit runs on GPU 0. Set CUDA_VISIBLE_DEVICES.")
    return array


def _from_interface(frame: Any, interface: dict[str, Any]) -> DeviceArray:
    shape = tuple(interface["shape"])
    strides = interface.get("strides") or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    stream = interface.get("stream") or _DEFAULT_STREAM
    return DeviceArray(frame, interface["data"][0], shape, strides, np.dtype(interface["typestr"]), stream)
