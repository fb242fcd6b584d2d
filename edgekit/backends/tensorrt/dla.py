"""Building for Orin's deep-learning accelerator, with the GPU taking the layers that it cannot."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgekit.backends.tensorrt.library import TensorRT
from edgekit.errors import EngineError


@dataclass
class Dla:
    """The DLA settings of one build."""

    core: int
    ranges: Mapping[str, float] | None = None  # each tensor's largest magnitude, for INT8 on TensorRT 10
    gpu_layers: list[str] = field(default_factory=list)  # the build fills in the layers that the DLA leaves to the GPU


def check_dla(tensorrt: TensorRT, core: int) -> None:
    """Raise EngineError unless this TensorRT can use this DLA core."""
    # TensorRT-RTX, for one, would accept the DLA settings and ignore them.
    if tensorrt.is_rtx or (10, 8) <= tensorrt.version <= (11, 4, 0) or tensorrt.version == (11, 5, 0):
        raise EngineError(
            f"{tensorrt.name} has no DLA support. Use JetPack 6.1 or 6.2 (TensorRT 10.3), or 7.2.2 (11.4.1),"
            " or leave DLA out."
        )
    runtime = tensorrt.api.Runtime(tensorrt.logger)  # every load comes here, and a Builder is slow and large
    if not 0 <= core < runtime.num_DLA_cores:
        raise EngineError(
            f"This board has {runtime.num_DLA_cores} DLA cores, so there is no core {core}. Orin Nano has none, Orin NX"
            " one or two, and AGX Orin two, counted from 0. Choose another core, or leave DLA out."
        )


def configure_dla(tensorrt: TensorRT, layers: Sequence[Any], config: Any, dla: Dla) -> Any:
    """Set up a build for the DLA. Return the INT8 calibrator, if any, which must stay alive through the build."""
    trt, calibrator = tensorrt.api, None
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = dla.core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if dla.ranges:
        config.int8_calibrator = calibrator = _calibrator(trt, calibration_cache(dla.ranges, tensorrt.version))
    dla.gpu_layers = [
        layer.name for layer in layers if layer.type != trt.LayerType.CONSTANT and not config.can_run_on_DLA(layer)
    ]
    return calibrator


def calibration_cache(ranges: Mapping[str, float], version: tuple[int, ...]) -> bytes:
    """Write tensors' ranges as scales, in the format of TensorRT's calibration cache."""
    major, minor, patch = version
    lines = [f"{name}: {struct.pack('>f', largest / 127).hex()}" for name, largest in ranges.items()]
    return "\n".join([f"TRT-{major * 10000 + minor * 100 + patch}-EntropyCalibration2", *lines, ""]).encode()


def _calibrator(trt: Any, cache: bytes) -> Any:
    """Make a calibrator with no images, so that TensorRT takes every scale from the cache."""

    class Calibrator(trt.IInt8EntropyCalibrator2):  # type: ignore[misc]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return cache

        def write_calibration_cache(self, cache: bytes) -> None:
            pass

    return Calibrator()
