"""Analysing an enhancer, whose one output is an image."""

from dataclasses import replace

import numpy as np

from edgekit.bundle import ImageOutput, Map, Recipe
from edgekit.compiler.analysers.analyser import BOX_OPTIONS, Analyser
from edgekit.compiler.analysers.dense_analysis import DENSE_RULES, MapKinds, analyse_maps
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Analysis, Samples
from edgekit.compiler.options import ConvertOptions
from edgekit.errors import InputError, option
from edgekit.progress import Progress
from edgekit.tasks.detection.decode import Floats

_NUMBER = r"-?\d{1,9}(?:\.\d{1,9})?"
_PLAUSIBLE_PIXELS, _LEAST_CONTRAST = (-128, 384), 2


def analyse(source: SourceModel, samples: Samples, options: ConvertOptions, progress: Progress) -> Analysis:
    """Describe the output image. It is in the input's units, unless the user gives its values for black and white."""
    if len(options.output_kinds or ()) > 1:
        raise InputError(f"An enhancer gives one image. Name just that output in {option('outputs')}.")
    pattern = f"image(:{_NUMBER}:{_NUMBER})?"
    kinds = MapKinds(ImageOutput, pattern, "image or image:BLACK:WHITE", _as_image, _describe_assumed)
    return analyse_maps(source, samples, options, kinds)


def _as_image(one: Map, kind: str, values: Floats, recipe: Recipe) -> Map:
    levels = [float(level) for level in kind.split(":")[1:]]
    if levels and levels[0] >= levels[1]:
        raise ValueError("an image's black must be below its white")
    gain, bias = (recipe.std * 3)[: one.channels], (recipe.mean * 3)[: one.channels]
    if levels:
        step = 255 / (levels[1] - levels[0])
        gain, bias = (step,) * one.channels, (-levels[0] * step,) * one.channels
    enlargement = max(1, one.width // recipe.width)
    one = replace(one, kind="image", gain=gain, bias=bias, rgb=recipe.color != "bgr", enlargement=enlargement)
    darkest, brightest = np.percentile(values * np.reshape(gain, (-1, 1, 1)) + np.reshape(bias, (-1, 1, 1)), (2, 98))
    if not levels and not _PLAUSIBLE_PIXELS[0] < darkest < brightest - _LEAST_CONTRAST < _PLAUSIBLE_PIXELS[1]:
        raise ValueError(
            f"read in the input's units, {one.output!r} gives pixels from {darkest:.0f} to {brightest:.0f}, so it needs"
            f" its own, as in {option('outputs', f'{one.output}=image:0:1')}"
        )
    return one


def _describe_assumed(one: Map) -> str:
    how = option("outputs", "NAME=image:BLACK:WHITE")
    return f"{one.output!r} is assumed to be in the input's units; {how} sets others."


ANALYSER = Analyser(analyse, DENSE_RULES, BOX_OPTIONS)
