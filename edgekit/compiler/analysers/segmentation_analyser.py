"""Analysing a segmenter, whose outputs are class maps, masks or plain values."""

from dataclasses import replace

from edgekit.bundle import DenseOutput, Map, Recipe
from edgekit.compiler.analysers.analyser import BOX_OPTIONS, Analyser
from edgekit.compiler.analysers.dense_analysis import DENSE_RULES, MapKinds, analyse_maps
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Analysis, Samples
from edgekit.compiler.options import ConvertOptions
from edgekit.errors import option
from edgekit.progress import Progress
from edgekit.tasks.detection.decode import Floats


def analyse(source: SourceModel, samples: Samples, options: ConvertOptions, progress: Progress) -> Analysis:
    """Describe each wanted output. Unless the user says otherwise, one channel is a mask and more are classes."""
    kinds = MapKinds(DenseOutput, "classes|mask|values", "classes, mask or values", _with_kind, _describe_assumed)
    return analyse_maps(source, samples, options, kinds)


def _with_kind(one: Map, kind: str, values: Floats, recipe: Recipe) -> Map:
    if kind == "values":
        return one
    is_mask = kind == "mask" or (not kind and one.channels == 1)
    probabilities = values.min() >= 0 and values.max() <= 1.0001
    return replace(one, kind="mask" if is_mask else "classes", logits=not probabilities)


def _describe_assumed(one: Map) -> str:
    what = "a mask" if one.kind == "mask" else "classes that exclude each other"
    how = option("outputs", "NAME=classes")
    return f"{one.output!r} is assumed to hold {what}; {how}, mask or values says what it holds."


ANALYSER = Analyser(analyse, DENSE_RULES, BOX_OPTIONS)
