"""The layers that ONNX or TensorRT lacks.

Each family is a pair of modules. `X.py` has its PyTorch modules, which are exported here and load torch on first use.
`X_onnx.py` needs no torch, and has the layers' ONNX bodies and the patterns that find them in other exports.
"""

import importlib
from typing import TYPE_CHECKING, Any

from edgekit.layers import attention_onnx, fourier_onnx, sampling_onnx, scan_onnx

if TYPE_CHECKING:
    from edgekit.layers.attention import DeformableAttention
    from edgekit.layers.fourier import InverseRealFft2, RealFft2
    from edgekit.layers.sampling import AffineSample, DySample
    from edgekit.layers.scan import SelectiveScan2d

__all__ = ["AffineSample", "DeformableAttention", "DySample", "InverseRealFft2", "RealFft2", "SelectiveScan2d"]

# Their patterns are tried in this order.
FAMILIES = (attention_onnx.FAMILY, sampling_onnx.FAMILY, fourier_onnx.FAMILY, scan_onnx.FAMILY)
LAYERS = {layer.name: layer for family in FAMILIES for layer in family.layers}


def __getattr__(name: str) -> Any:
    for family in FAMILIES:
        if LAYERS.get(name) in family.layers:
            return getattr(importlib.import_module(family.torch_module), name)
    raise AttributeError(f"module 'edgekit.layers' has no attribute {name!r}")
