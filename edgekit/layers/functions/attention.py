"""TRANSITIONAL: for doctor/plugin_bundles.py."""

from edgekit.layers.attention_onnx import point_maps

__all__ = ["point_maps"]
