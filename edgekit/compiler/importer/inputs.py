"""Which of a graph's inputs are images, and giving the graph one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgekit.bundle import Recipe
from edgekit.errors import ModelError

Dimensions = tuple[int | None, ...]

_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.UINT8)
_CHANNELS = (1, 3)


@dataclass(frozen=True)
class ImageInput:
    """A free axis is None."""

    name: str
    batch: int | None
    channels: int
    height: int | None
    width: int | None
    layout: Literal["nchw", "nhwc"]
    takes_bytes: bool  # declared as uint8, so the graph does its own normalising


def image_inputs(model: onnx.ModelProto) -> tuple[ImageInput, ...]:
    """The image inputs. Any other must be the image's size or scale, or a mask of its valid pixels."""
    images = {value.name: image for value in model.graph.input if (image := _as_image(value))}
    others = [value for value in model.graph.input if value.name not in images]
    if not images or not all(_is_size(value) or _is_mask(value) for value in others):
        listed = ", ".join(f"{value.name} {_shape_text(value)}" for value in model.graph.input) or "nothing"
        raise ModelError(
            f"The model takes {listed}. edgekit feeds images of 1 or 3 channels, as NCHW or NHWC, and their size."
            " Export the model with only such inputs, or convert it with --task tensor to fill them yourself."
        )
    return tuple(images.values())


def at_size(model: onnx.ModelProto, recipes: Sequence[Recipe], batch: int | None) -> onnx.ModelProto:
    """A copy that takes only the recipes' float tensors.

    A size or scale input becomes ones, which leaves boxes in the network's own units. A mask becomes all valid.
    """
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    graph, images = sized.graph, {recipe.input: recipe for recipe in recipes}
    for value in model.graph.input:
        dimensions = _dimensions(value)
        if value.name not in images:
            whole = (batch or 1, recipes[0].height, recipes[0].width) if _is_mask(value) else (1, 1)
            ones = np.ones([size or usual for size, usual in zip(dimensions, whole, strict=False)])
            dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            graph.initializer.append(numpy_helper.from_array(ones.astype(dtype), value.name))
        elif len(dimensions) == 3:
            _drop_batch_axis(graph, value.name)
    del graph.input[:]
    graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (batch or "batch", *recipe.shape))
        for name, recipe in images.items()
    )
    for output in graph.output:
        output.ClearField("type")
    return sized


def _drop_batch_axis(graph: onnx.GraphProto, name: str) -> None:
    """For a graph that takes one image as [channels, height, width]."""
    for node in graph.node:
        node.input[:] = [f"{name}.single" if read == name else read for read in node.input]
    graph.initializer.append(numpy_helper.from_array(np.array(0, np.int64), f"{name}.index"))
    graph.node.insert(0, helper.make_node("Gather", [name, f"{name}.index"], [f"{name}.single"]))


def _as_image(value: onnx.ValueInfoProto) -> ImageInput | None:
    dimensions, element = _dimensions(value), value.type.tensor_type.elem_type
    if len(dimensions) == 3 and 3 in (dimensions[0], dimensions[2]):
        dimensions = (1, *dimensions)
    if len(dimensions) != 4 or element not in _PIXEL_TYPES:
        return None
    batch, first, second, last = dimensions
    takes_bytes = element == TensorProto.UINT8
    if first not in _CHANNELS and last in _CHANNELS:
        return ImageInput(value.name, batch, last or 3, first, second, "nhwc", takes_bytes)
    if first in (*_CHANNELS, None):
        return ImageInput(value.name, batch, first or 3, second, last, "nchw", takes_bytes)
    return None


def _is_size(value: onnx.ValueInfoProto) -> bool:
    dimensions = _dimensions(value)
    return len(dimensions) in (1, 2) and dimensions[-1] == 2


def _is_mask(value: onnx.ValueInfoProto) -> bool:
    return len(_dimensions(value)) == 3 and value.type.tensor_type.elem_type not in _PIXEL_TYPES


def _dimensions(value: onnx.ValueInfoProto) -> Dimensions:
    return tuple(size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim)


def _shape_text(value: onnx.ValueInfoProto) -> str:
    return f"[{', '.join(str(size or '?') for size in _dimensions(value))}]"
