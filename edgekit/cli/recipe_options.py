"""The options that say how a source model is fed, which `convert` and `inspect` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgekit.errors import InputError

if TYPE_CHECKING:
    from edgekit.compiler.preprocessing import Overrides

Calib = Annotated[
    Path | None,
    typer.Option(metavar="DIR|VIDEO|NPZ", help="Frames like the camera's, or tensors, to calibrate and to verify on."),
]
Task = Annotated[str, typer.Option(metavar="detect|segment|enhance|tensor", help="What kind of model it is.")]
Outputs = Annotated[
    str | None, typer.Option(metavar="NAME=KIND,...", help="The dense outputs to keep: classes, mask, values or image.")
]
Thermal = Annotated[
    str | None, typer.Option(metavar="LOW:HIGH", help="The 16-bit counts that are black and white, or 1%:99%.")
]
Color = Annotated[str | None, typer.Option(metavar="rgb|bgr", help="The colour order that the model takes.")]
Mean = Annotated[str | None, typer.Option(metavar="A,B,C", help="Subtracted from each channel.")]
Std = Annotated[str | None, typer.Option(metavar="A,B,C", help="Each channel is then divided by it.")]
Fit = Annotated[
    str | None, typer.Option(metavar="letterbox|letterbox-top-left|stretch", help="How a frame fills the input.")
]
Names = Annotated[Path | None, typer.Option(metavar="FILE", help="Class names: text, JSON or YAML.")]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="The input's size, for a model that takes any.")]
RecipeFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file that describes input and head.")]


def overrides(
    color: Color, mean: Mean, std: Std, fit: Fit, names: Names, size: Size, recipe: RecipeFile
) -> "Overrides":
    from edgekit.arguments import parse_size
    from edgekit.compiler.preprocessing import Overrides

    sides = parse_size("size", size, square=True)
    return Overrides(color, _numbers("mean", mean), _numbers("std", std), fit, names, sides, recipe)


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--{option} is {text!r}. Pass one number, or one a channel with commas between.") from None
