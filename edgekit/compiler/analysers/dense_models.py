"""Describing a segmenter or an enhancer: how it is fed, and what each of its outputs is."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle import DenseOutput, DetectionOutput, ImageOutput, Map, ModelSpec, Origin, Recipe
from edgekit.compiler.calibration.lazy import joined
from edgekit.compiler.heads import Analysis
from edgekit.compiler.heads.cutting import cut_at
from edgekit.compiler.heads.probing import probe, with_working_batch
from edgekit.compiler.heads.tail import Tail
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.preprocessing import settings as known
from edgekit.compiler.preprocessing.metadata import read_metadata
from edgekit.compiler.preprocessing.names import names_for
from edgekit.compiler.preprocessing.size import input_size
from edgekit.compiler.preprocessing.standards import recipes_for
from edgekit.compiler.synthetic import generated_samples
from edgekit.errors import InputError, ModelError

_NUMBER = r"(-?\d{1,9}(?:\.\d{1,9})?)"
_KINDS = {"segment": "classes|mask|values", "enhance": f"image(?::{_NUMBER}:{_NUMBER})?"}
_FRAMES_PROBED = 3
_COARSEST_STRIDE = 32
_PLAUSIBLE_PIXELS, _LEAST_CONTRAST = (-128, 384), 2


def describe_maps(source: SourceModel, samples: Samples, settings: ConvertOptions) -> Analysis:
    given, (read, notes) = settings.overrides.settings(), read_metadata(source)
    size, size_origin = input_size(source, given.size, read.size)
    stated, origins = known.merged([("given", given), ("read", read)])
    recipes = recipes_for(source.inputs, stated.over(known.RecipeSettings(fit="stretch")), size)
    origins.pop("other_inputs", None)
    assumed: dict[str, Origin] = dict.fromkeys(("color", "mean", "std", "fit", "names"), "assumed")
    origins = assumed | origins | {"size": size_origin}
    notes += _on_recipe(recipes[0], origins)

    tail = probe(source, recipes)
    kinds = _kinds(tail, settings)
    maps = [_shaped(name, tail, recipes[0]) for name in kinds]
    model = cut_at(tail.model, tail.model.graph.node, {name: tail.values[name].shape for name in kinds})
    network = Network(with_working_batch(model, tail), ModelSpec(recipes, DetectionOutput(None)))
    runs = [network.run(images) for images in joined(samples[:_FRAMES_PROBED], generated_samples(len(recipes)))]
    try:
        maps = [
            _of_kind(one, kinds[one.output], np.stack([one.planes(run[one.output]) for run in runs]), recipes[0])
            for one in maps
        ]
    except ValueError as error:
        raise InputError(f"The outputs do not fit --task {settings.task}: {error}. Correct it or --outputs.") from None
    origins["outputs"] = "given" if settings.outputs else "assumed"
    if not settings.outputs:
        notes.append(_on_kind(maps[0]))
    names: tuple[str, ...] = ()
    if classes := next((one.channels for one in maps if one.kind in ("classes", "mask")), 0):
        if stated.names and len(stated.names) != classes:
            raise InputError(
                f"There are {len(stated.names)} class names for {classes} channels."
                " Pass one name for each channel with --names, a background's included."
            )
        names, note = names_for(classes, stated.names, origins["names"])
        notes += [note] if note and classes > 1 else []
    batch = source.batch or 1
    network = Network(
        network.proto,
        ModelSpec(
            recipes,
            (ImageOutput if settings.task == "enhance" else DenseOutput)(tuple(maps), names),
            batch=batch,
            origins=origins,
            scaling=settings.thermal,
        ),
    )
    return Analysis(network, tuple(notes), lambda _: network)


def _kinds(tail: Tail, settings: ConvertOptions) -> dict[str, str]:
    """By output. An empty kind is left to the number of channels."""
    choices = "image or image:BLACK:WHITE" if settings.task == "enhance" else "classes, mask or values"
    how = f"Pass --outputs NAME=KIND,... for those that you want, with {choices} as each kind."
    if not settings.outputs:
        if len(tail.outputs) > 1:
            raise InputError(f"The model has the outputs {list(tail.outputs)}. {how}")
        return dict.fromkeys(tail.outputs, "image" if settings.task == "enhance" else "")
    for name, kind in settings.outputs.items():
        if name not in tail.outputs or not re.fullmatch(_KINDS[settings.task], kind):
            raise InputError(f"--outputs has {name}={kind}, and the model's outputs are {list(tail.outputs)}. {how}")
    if settings.task == "enhance" and len(settings.outputs) > 1:
        raise InputError("An enhancer gives one image. Name just that output in --outputs.")
    return dict(settings.outputs)


def _shaped(name: str, tail: Tail, recipe: Recipe) -> Map:
    value = tail.values.get(name)
    if value is None or value.dtype != np.float32:
        raise ModelError(
            f"The output {name!r} is not a float tensor. Export the model without its ArgMax or threshold."
        )
    last = recipe.layout == "nhwc"
    if value.ndim in (3, 4) and len(value) == tail.batch:
        shape = (1, *value.shape[1:]) if value.ndim == 3 else value.shape[1:]
        channels, height, width = np.roll(shape, int(last and value.ndim == 4)).tolist()
        # The same stride both ways, give or take a cell.
        covers = abs(width * recipe.height - height * recipe.width) <= max(recipe.width, recipe.height)
        if covers and channels and width * _COARSEST_STRIDE >= recipe.width:
            return Map(name, "values", channels, height, width, last)
    raise ModelError(
        f"The output {name!r} has the shape {list(value.shape)}, which is no {recipe.layout.upper()} map of the"
        f" {recipe.width}x{recipe.height} input. Leave it out with --outputs, or convert with --task tensor."
    )


def _of_kind(one: Map, kind: str, values: NDArray[Any], recipe: Recipe) -> Map:
    """`values` are the output on some frames, as (frames, channels, height, width)."""
    if kind.startswith("image"):
        return _image(one, [float(level) for level in kind.split(":")[1:]], values, recipe)
    if kind == "values":
        return one
    probabilities = values.min() >= 0 and values.max() <= 1.0001
    return replace(
        one, kind="mask" if kind == "mask" or (not kind and one.channels == 1) else "classes", logits=not probabilities
    )


def _image(one: Map, levels: list[float], values: NDArray[Any], recipe: Recipe) -> Map:
    """In the units of the input, unless the values for black and white are given."""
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
            f" its own, as in --outputs {one.output}=image:0:1"
        )
    return one


def _on_recipe(recipe: Recipe, origins: dict[str, Origin]) -> Iterator[str]:
    mean, std = (",".join(f"{value:g}" for value in values) for values in (recipe.mean, recipe.std))
    values = {"color": recipe.color, "mean": mean, "std": std, "fit": recipe.fit}
    values["size"] = f"{recipe.width}x{recipe.height}"
    if options := [
        f"--{key} {value}" for key, value in values.items() if origins[key] == "assumed" and value != "gray"
    ]:
        yield f"Assumed, and not measured: {' '.join(options)}. Pass those that the model was trained with."


def _on_kind(one: Map) -> str:
    if one.kind == "image":
        return f"{one.output!r} is assumed to be in the input's units; --outputs NAME=image:BLACK:WHITE sets others."
    what = "a mask" if one.kind == "mask" else "classes that exclude each other"
    return f"{one.output!r} is assumed to hold {what}; --outputs NAME=classes, mask or values says what it holds."
