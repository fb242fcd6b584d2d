"""What the user says about a model, in options and in a TOML recipe."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgekit.compiler.preprocessing.settings import RecipeSettings
from edgekit.errors import InputError
from edgekit.media.files import read_text
from edgekit.media.names import names_in, read_names
from edgekit.tasks.detection.postprocess import DecodeFunction

_CHOICES = {"color": ("rgb", "bgr", "gray"), "fit": ("letterbox", "letterbox-top-left", "stretch")}


@dataclass(frozen=True)
class Overrides:
    """Each value beats the recipe file's, which beats the model's metadata. None leaves it to them."""

    color: str | None = None
    mean: Sequence[float] | float | None = None  # in pixels from 0 to 255, or as fractions of 255
    std: Sequence[float] | float | None = None
    fit: str | None = None
    names: Sequence[str] | str | os.PathLike[str] | None = None  # the names, or a file of them
    size: tuple[int, int] | None = None  # width and height
    recipe: str | os.PathLike[str] | None = None  # a TOML file
    decode: DecodeFunction | None = None

    def settings(self) -> RecipeSettings:
        options = {name: getattr(self, name) for name in ("color", "mean", "std", "fit", "names", "size")}
        try:
            settings = _checked({name: value for name, value in options.items() if value is not None}, Path())
        except InputError:  # about the file of names, with its own fix
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"An option is not usable: {error}. Correct it, or leave it out.") from None
        return settings.over(read_recipe(Path(self.recipe))) if self.recipe else settings


def read_recipe(path: Path) -> RecipeSettings:
    text = read_text(path)
    try:
        return _checked(msgspec.toml.decode(text), path.parent)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The recipe {path} is not usable: {error}. docs/models.md lists its keys.") from None


def _checked(values: dict[str, Any], folder: Path) -> RecipeSettings:
    """Raises ValueError. A file of names is looked for from `folder`."""
    for key, choices in _CHOICES.items():
        if key in values:
            values[key] = str(values[key]).strip().lower().replace("grey", "gray")
            if values[key] not in choices:
                raise ValueError(f"{key} is {values[key]!r}, and must be one of {', '.join(choices)}")
    for key in {"mean", "std", "size"}.intersection(values):
        values[key] = np.atleast_1d(values[key]).tolist()
    if len(values.get("size", ())) == 1:
        values["size"] *= 2
    if isinstance(names := values.get("names"), str | os.PathLike):
        values["names"] = read_names(folder / names)
    elif names is not None:
        values["names"] = names_in(names if isinstance(names, dict) else list(names))
    return _in_pixels(msgspec.convert(values, RecipeSettings))


def _in_pixels(settings: RecipeSettings) -> RecipeSettings:
    """PyTorch's convention gives both as fractions of 255. A mean of 0 with a std of 1 means plain pixels."""
    if settings.other_inputs:
        settings = msgspec.structs.replace(settings, other_inputs=tuple(map(_in_pixels, settings.other_inputs)))
    mean, std = max(settings.mean or (0,)), max(settings.std or (1,))
    if std < 1 < mean or 0 < mean < 1 < std:
        raise ValueError(
            "mean and std are in different units. Give both in pixels from 0 to 255, or both as fractions of 255;"
            " a factor that multiplies the pixels is 1 / std"
        )
    if not (mean <= 1 and std <= 1 and (mean > 0 or std < 1)):
        return settings
    scaled = {
        key: tuple(round(255 * value, 6) for value in settings.known[key])
        for key in {"mean", "std"} & {*settings.known}
    }
    return msgspec.structs.replace(settings, **scaled)
