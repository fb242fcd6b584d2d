"""The recipes that detectors are commonly trained with."""

from collections.abc import Sequence
from itertools import chain, repeat

from edgekit.bundle import Head, Recipe
from edgekit.bundle.recipe import Color
from edgekit.compiler.importer import ImageInput, SourceModel
from edgekit.compiler.preprocessing.settings import RecipeSettings
from edgekit.errors import InputError

UNIT = RecipeSettings(mean=(0.0,), std=(255.0,))
PLAIN = RecipeSettings(mean=(0.0,), std=(1.0,))
IMAGENET = RecipeSettings(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
NORMALISATIONS = (
    UNIT,
    IMAGENET,
    PLAIN,
    RecipeSettings(mean=(127.5,), std=(127.5,)),
    RecipeSettings(mean=(123.0, 117.0, 104.0), std=(1.0,)),
)
"""Channel values are in the order red, green, blue."""

_STARTING_POINT = RecipeSettings("rgb", fit="letterbox", pad=114).over(UNIT)


def lists_queries(head: Head) -> bool:
    return head.iou is None and head.coding in ("xyxy", "cxcywh")


def standard_for(source: SourceModel, head: Head | None) -> RecipeSettings:
    """What a head's family is trained with. Where its members differ, the setting is left open."""
    if head is None:
        return RecipeSettings(fit="letterbox")
    if head.coding == "yolox":
        return RecipeSettings("bgr", fit="letterbox-top-left").over(PLAIN)
    if lists_queries(head):
        takes_size = len(source.model.graph.input) > len(source.inputs)  # as RT-DETR and its heirs are exported
        normalisation = IMAGENET if head.background else UNIT if takes_size else RecipeSettings()
        return RecipeSettings("rgb", fit="stretch").over(normalisation)
    in_one_table = head.levels[0].box.output == head.levels[0].scores.output
    if head.coding == "ltrb":
        is_yolo = head.bins in (1, 16, 17) and head.cell_offset == 0.5
    else:
        is_yolo = head.coding == "yolov5" or in_one_table
    return RecipeSettings("rgb", fit="letterbox").over(UNIT) if is_yolo else RecipeSettings(fit="stretch")


def in_color(normalisation: RecipeSettings, color: str | None) -> RecipeSettings:
    """One of the standard normalisations, with its channels in this order."""
    step = -1 if color == "bgr" else 1
    mean, std = (values and values[::step] for values in (normalisation.mean, normalisation.std))
    return RecipeSettings(mean=mean, std=std)


def recipes_for(inputs: Sequence[ImageInput], settings: RecipeSettings, size: tuple[int, int]) -> tuple[Recipe, ...]:
    """A recipe an input. What the settings leave open gets a starting value."""
    recipes = []
    for image, own in zip(inputs, chain([settings], settings.other_inputs or (), repeat(settings)), strict=False):
        values = own.over(settings).over(_STARTING_POINT).known
        if image.channels == 3 and values["color"] == "gray":
            raise InputError("The colour is given as gray, but the model takes 3 channels. Use rgb or bgr.")
        mean, std = (_for_channels(values[key], image.channels) for key in ("mean", "std"))
        color: Color = values["color"] if image.channels == 3 else "gray"
        width, height = image.width or size[0], image.height or size[1]
        recipes.append(Recipe(image.name, width, height, values["fit"], values["pad"], color, mean, std, image.layout))
    return tuple(recipes)


def _for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (sum(values) / len(values),) * channels
