"""What a graph may be at one input size: the user's own description, or the readings that were found."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx

from edgekit.bundle import Head
from edgekit.compiler.heads.cutting import cut_at, cut_for
from edgekit.compiler.heads.probing import with_working_batch
from edgekit.compiler.heads.reading import HeadCandidate, tensors_of
from edgekit.compiler.heads.search import find_readings
from edgekit.compiler.heads.tail import Tail
from edgekit.compiler.preprocessing.settings import HeadSettings, RecipeSettings
from edgekit.errors import InputError, ModelError
from edgekit.tasks.detection.postprocess import DecodeFunction

_MOST_LISTED = 12


@dataclass(frozen=True)
class Cut:
    model: onnx.ModelProto
    readings: list[HeadCandidate]  # all of this one graph's outputs; none where a decode function reads them
    classes: int


def cut_graph(tail: Tail, size: tuple[int, int], settings: RecipeSettings, decode: DecodeFunction | None) -> Cut:
    if decode:
        shapes = {name: _plain_output(tail, name).shape for name in tail.outputs}
        model = cut_at(tail.model, tail.model.graph.node, shapes)
        return Cut(with_working_batch(model, tail), [], _classes_from(decode, tail))
    if settings.head:
        readings = [HeadCandidate(_described(tail, settings.head, size), "given")]
    else:
        readings = find_readings(tail, size, settings.anchors, len(settings.names or ()) or None)
    if not readings:
        raise _unknown_head(tail, settings)
    if settings.anchors and (readings[0].head.coding != "yolov5" or readings[0].boxes != "assumed"):
        raise InputError("The recipe lists anchors, but this model has its own or uses none. Remove `anchors`.")
    model, head = cut_for(tail, readings[0])
    return Cut(with_working_batch(model, tail), [replace(readings[0], head=head), *readings[1:]], head.classes)


def _described(tail: Tail, described: HeadSettings, size: tuple[int, int]) -> Head:
    try:
        head = described.head(*size)
        head.check_fits({name: tail.values[name].shape[1:] for name in tail.outputs if name in tail.values})
        for name in tensors_of(head):
            _plain_output(tail, name, rank=3)
        _check_every_cell_is_read(tail, head)
    except ValueError as error:
        raise InputError(f"The recipe's head does not fit the model: {error}. Correct the recipe.") from None
    return head


def _check_every_cell_is_read(tail: Tail, head: Head) -> None:
    """A stride that is too large would otherwise read a map's first cells as the whole picture."""
    ends: Counter[str] = Counter()
    for level in head.levels:
        ends[level.box.output] = max(ends[level.box.output], level.box.cell + level.cells)
    for level in head.levels:
        _, cells = level.box.table_shape(tail.values[level.box.output].shape[1:])
        if (read := ends[level.box.output]) != cells:
            raise ValueError(f"its levels cover {read} of the {cells} cells in {level.box.output!r}")


def _plain_output(tail: Tail, name: str, rank: int = 2) -> np.ndarray:
    value = tail.values.get(name)
    if value is None or value.dtype != np.float32 or value.ndim < rank or len(value) != tail.batch:
        raise ModelError(
            f"The output {name!r} is not a float tensor with a batch axis. Export the model without post-processing."
        )
    return value


def _classes_from(decode: DecodeFunction, tail: Tail) -> int:
    decoded = decode({name: tail.values[name][0] for name in tail.outputs})
    shapes = [np.shape(array) for array in decoded] if isinstance(decoded, tuple | list) else []
    if [len(shape) for shape in shapes] != [2, 2] or shapes[0] != (shapes[1][0], 4) or not shapes[1][1]:
        raise InputError(
            f"The decode function gave {shapes or type(decoded).__name__}."
            " Return (N, 4) corners in network pixels and (N, classes) scores."
        )
    return shapes[1][1]


def _unknown_head(tail: Tail, settings: RecipeSettings) -> ModelError:
    def listed(texts: list[str]) -> str:
        return ", ".join(texts[:_MOST_LISTED]) + (
            f" and {len(texts) - _MOST_LISTED} more" * (len(texts) > _MOST_LISTED)
        )

    shapes = {name: list(value.shape) for name, value in tail.values.items()}
    outputs = listed([f"{name!r} {shapes.get(name, '(a sequence)')}" for name in tail.outputs])
    layers = listed([str(shapes[name]) for name in tail.roots]) or "nothing"
    tasks = _likely_tasks([shapes.get(name, []) for name in tail.outputs])
    anchors = "check that the recipe lists `anchors` for each map" if settings.anchors else "list their `anchors`"
    return ModelError(
        f"The model's head is not one that edgekit knows. Its outputs are {outputs}. Its last layers give {layers}."
        " If it detects upright boxes, describe the head in a TOML file and pass it with --recipe (for raw"
        f" anchor-based maps, {anchors}), or pass decode= to edgekit.convert. docs/models.md shows both."
        f" If it is no detector, declare what it is with {tasks}."
    )


def _likely_tasks(shapes: list[list[int]]) -> str:
    if any(len(shape) == 4 and 3 in (shape[1], shape[3]) for shape in shapes):
        return "--task enhance (image to image) or --task segment"
    return "--task segment" if any(len(shape) == 4 for shape in shapes) else "--task tensor"
