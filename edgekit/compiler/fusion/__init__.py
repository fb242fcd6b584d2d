"""The nonstandard layers in a graph: finding them, and the graph's forms with and without plugins."""

from edgekit.compiler.fusion.forms import (
    attach_bodies,
    body_tensors,
    defines_layer,
    float32_inputs,
    is_layer,
    layer_names,
    output_shape,
    takes_any_size,
    uses_builtin,
    with_layers,
    with_plugins,
    without_plugins,
)
from edgekit.compiler.fusion.search import fuse

__all__ = [
    "attach_bodies",
    "body_tensors",
    "defines_layer",
    "float32_inputs",
    "fuse",
    "is_layer",
    "layer_names",
    "output_shape",
    "takes_any_size",
    "uses_builtin",
    "with_layers",
    "with_plugins",
    "without_plugins",
]
