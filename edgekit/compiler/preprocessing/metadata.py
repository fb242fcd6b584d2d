"""What a model file says about itself."""

import ast
import json
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from onnx import numpy_helper

from edgekit.bundle import Head
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.importer.reading import USUAL_SIZE_KEY
from edgekit.compiler.preprocessing.settings import RecipeSettings
from edgekit.compiler.preprocessing.standards import PLAIN, UNIT, lists_queries
from edgekit.errors import ModelError
from edgekit.media.names import names_in

RECIPE_KEY = "edgekit.recipe"

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_SHOWS_PLAIN_PIXELS: dict[str, Callable[[Any], bool]] = {
    "Div": lambda divisor: bool(((divisor > 30) & (divisor <= 256)).all()),
    "Mul": lambda factor: bool(((factor < 1 / 30) & (factor >= 1 / 256)).all()),
    "Sub": lambda mean: bool(((mean > 30) & (mean < 225)).all()),
}
_OTHER_TASKS = {"classify": "classes without boxes"}


def read_metadata(source: SourceModel) -> tuple[RecipeSettings, list[str]]:
    """The settings, and a note for each entry that could not be read."""
    if gives := _OTHER_TASKS.get(source.metadata.get("task", "")):
        raise ModelError(
            f"{source.name} predicts {gives}, which only an Engine returns. Convert it with --task tensor."
        )
    settings, notes = _stated_by_the_graph(source), []
    parsers: dict[str, Callable[[str], Any]] = {"names": _names, "imgsz": _size, RECIPE_KEY: _recipe}  # the last wins
    if source.resizable and USUAL_SIZE_KEY in source.metadata:
        parsers = {USUAL_SIZE_KEY: lambda text: {"size": json.loads(text)}} | parsers
    for key, parse in parsers.items():
        if key in source.metadata:
            try:
                settings = msgspec.convert(parse(source.metadata[key]), RecipeSettings).over(settings)
            except _UNREADABLE as error:
                notes.append(f"The model's metadata entry {key!r} is passed over, as it cannot be read: {error}.")
    return settings, notes


def exporters_recipe(source: SourceModel, head: Head | None) -> RecipeSettings:
    """Ultralytics' exporters, known by two entries that they all write, have one recipe, stretched for RT-DETR."""
    if not {"stride", "names"} <= source.metadata.keys():
        return RecipeSettings()
    return RecipeSettings("rgb", fit="stretch" if head and lists_queries(head) else "letterbox").over(UNIT)


def _recipe(text: str) -> dict[str, Any]:
    """An object of a recipe's fields, or a list of them, one an input."""
    stated = json.loads(text)
    first, *others = (_recipe_fields(dict(fields)) for fields in (stated if isinstance(stated, list) else [stated]))
    return first | {"other_inputs": others or None}


def _recipe_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if "width" in fields and "height" in fields:
        fields["size"] = fields["width"], fields["height"]
    return {key: value for key, value in fields.items() if key in RecipeSettings.__struct_fields__}


def _names(text: str) -> dict[str, Any]:
    return {"names": names_in(ast.literal_eval(text))}


def _size(text: str) -> dict[str, Any]:
    return {"size": np.broadcast_to(ast.literal_eval(text), 2)[::-1].tolist()}


def _stated_by_the_graph(source: SourceModel) -> RecipeSettings:
    """A graph that takes bytes, or whose first step normalises values from 0 to 255, wants plain pixels."""
    graph, name = source.model.graph, source.inputs[0].name
    constants = {tensor.name: tensor for tensor in graph.initializer}
    plain = source.inputs[0].takes_bytes
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif name in node.input and node.op_type in ("Cast", "Identity", "Transpose"):
            name = node.output[0]
        elif name in node.input and node.op_type in _SHOWS_PLAIN_PIXELS:
            operands = [numpy_helper.to_array(constants[other]) for other in node.input if other in constants]
            plain |= any(map(_SHOWS_PLAIN_PIXELS[node.op_type], operands))
    return PLAIN if plain else RecipeSettings()
