"""Measuring a segmenter's normalisation and colour order.

A segmenter is confident of something whatever it is fed, but only on input like that of its training does it give a
mirrored frame the mirrored map. So recipes are compared by that consistency.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import Map, Origin, Recipe
from edgekit.bundle.recipe import Color
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.preprocessing.recipe_defaults import NORMALISATIONS, for_channels
from edgekit.compiler.preprocessing.recipe_search import CandidateRunner, paired_t
from edgekit.compiler.preprocessing.recipe_settings import RecipeSettings
from edgekit.errors import ModelError, option
from edgekit.progress import Progress

_STAGE = "Measuring the recipe"
_MOST_FRAMES, _ROUND = 96, 6
_PATIENCE = 18  # frames, after which a search goes on only while the first candidate is in doubt
_FEWEST_FRAMES = 6  # on which some recipe gives a map that is not blank
_CONSISTENT, _INCONSISTENT = 0.8, 0.6  # Cohen's kappa, by Landis and Koch's scale: almost perfect, and moderate
_WORTH_A_NOTE = 0.02  # a lead in kappa
_T_CLEAR, _T_DOUBT = 3.0, 1.0  # paired t statistics, at which one recipe beats another or may yet


class MeasuredRecipe(NamedTuple):
    """The first image's recipe, with the origins of what was measured, and notes."""

    recipe: Recipe
    origins: dict[str, Origin]
    notes: list[str]


def measure_recipe(
    network: Network, one: Map, assumed: Sequence[str], samples: Samples, progress: Progress
) -> MeasuredRecipe:
    """Replace assumed settings where others make a mask or class map consistent, and clearly more so."""
    search, recipe = _Search(network, one, samples, progress), network.spec.recipes[0]
    origins: dict[str, Origin] = {}
    notes = []
    stages = [["mean", "std"]] * ({"mean", "std"} <= {*assumed}) + [["color"]] * ("color" in assumed)
    for keys in stages if len(samples) >= _FEWEST_FRAMES else ():
        if keys == ["color"]:
            candidates = [recipe, _swapped(recipe, with_normalisation="mean" in assumed)]
        else:
            candidates = [recipe, *(_normalised(recipe, settings) for settings in NORMALISATIONS)]
        left = search.eliminate([*dict.fromkeys(candidates)]) if len({*candidates}) > 1 else []
        # Under a known normalisation, one of the two colour orders is right. An unknown one may be none of ours.
        least = _CONSISTENT if "mean" in assumed else _INCONSISTENT
        if not (left and search.mean(left[0]) >= least):
            continue
        if replaced := recipe not in left:
            if search.is_blank(recipe):
                raise _found_nothing(recipe, left[0], keys)
            recipe = left[0]
        if len(left) == 1:
            origins |= dict.fromkeys(keys, "measured")
        elif replaced:
            notes.append(
                f"The {option('calib')} frames rule out the default recipe. `{_spelled(recipe, keys)}` is the most"
                " consistent of several that they do not."
            )
        elif search.mean(left[0]) > search.mean(recipe) + _WORTH_A_NOTE:
            notes.append(
                f"The maps are more consistent with `{_spelled(left[0], keys)}`, but not clearly so. More"
                f" {option('calib')} frames may settle it."
            )
    if (consistency := search.mean(recipe)) < _INCONSISTENT:
        notes.append(
            f"The maps of a {option('calib')} frame and of its mirror image agree poorly (kappa {consistency:.2f})."
            " Either the recipe is wrong, or the frames do not show what the model segments."
        )
    return MeasuredRecipe(recipe, origins, notes)


class _Search:
    """Measures each recipe's consistency, once a frame. It is NaN on a frame whose two maps are blank."""

    def __init__(self, network: Network, one: Map, samples: Samples, progress: Progress) -> None:
        self._runner, self._map, self._samples, self._progress = CandidateRunner(network), one, samples, progress
        self._kappas: dict[Recipe, list[float]] = {}

    def eliminate(self, candidates: Sequence[Recipe]) -> list[Recipe]:
        """Return the recipes that no other clearly beats, the best first, or none if the maps show too little."""
        left, total, enough = list(candidates), min(len(self._samples), _MOST_FRAMES), False
        for frames in [*range(_ROUND, total, _ROUND), total]:
            self._progress(_STAGE, frames - 1, total)
            kappas = np.array([self._measure(recipe, frames) for recipe in left])
            shown = ~np.isnan(kappas).all(axis=0)
            if not (enough := shown.sum() >= _FEWEST_FRAMES):
                if frames >= _PATIENCE:
                    break
                continue
            scores = dict(zip(left, np.nan_to_num(kappas[:, shown]), strict=True))
            best, *others = sorted(left, key=lambda recipe: -scores[recipe].sum())
            left = [best, *(recipe for recipe in others if paired_t(scores[best], scores[recipe]) < _T_CLEAR)]
            in_doubt = candidates[0] in left and paired_t(scores[best], scores[candidates[0]]) >= _T_DOUBT
            all_equal = all(np.allclose(scores[best], scores[recipe], atol=0.01) for recipe in left)
            level = scores[best].mean()
            if level < _INCONSISTENT or (all_equal and level >= _CONSISTENT) or (frames >= _PATIENCE and not in_doubt):
                break
        self._progress(_STAGE, total, total)
        return left if enough else []

    def mean(self, recipe: Recipe) -> float:
        """Return a recipe's mean consistency so far, or NaN where too few maps were not blank."""
        kappas = [kappa for kappa in self._kappas.get(recipe, ()) if not np.isnan(kappa)]
        return float(np.mean(kappas)) if len(kappas) >= _FEWEST_FRAMES else np.nan

    def is_blank(self, recipe: Recipe) -> bool:
        """Tell whether every map so far was blank."""
        return bool(np.isnan(self._kappas[recipe]).all())

    def _measure(self, recipe: Recipe, frames: int) -> list[float]:
        kappas, spec = self._kappas.setdefault(recipe, []), self._runner.network.spec
        # A frame that fills the input is mirrored about the map's own middle.
        spec = spec.with_recipes([replace(one, fit="stretch") for one in (recipe, *spec.recipes[1:])])
        for frame in range(len(kappas), frames):
            images = self._samples[frame]
            plain, mirrored = (self._runner.run(seen, spec) for seen in (images, [one[:, ::-1] for one in images]))
            kappas.append(_kappa(self._labels(plain), self._labels(mirrored)[..., ::-1]))
        return kappas[:frames]

    def _labels(self, outputs: Tensors) -> NDArray[Any]:
        planes = self._map.planes(outputs[self._map.output])
        return planes.argmax(axis=0) if self._map.kind == "classes" else planes > (0 if self._map.logits else 0.5)


def _kappa(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return Cohen's kappa of two maps of labels: their agreement beyond chance. It is NaN if both are blank."""
    labels = int(max(first.max(), second.max())) + 1
    ours, theirs = (np.bincount(one.ravel(), minlength=labels) / one.size for one in (first, second))
    if max(ours) == max(theirs) == 1:
        return np.nan
    return float(((first == second).mean() - ours @ theirs) / (1 - ours @ theirs))


def _normalised(recipe: Recipe, settings: RecipeSettings) -> Recipe:
    mean, std = (for_channels(settings.known[key], recipe.channels) for key in ("mean", "std"))
    step = -1 if recipe.color == "bgr" else 1
    return replace(recipe, mean=mean[::step], std=std[::step])


def _swapped(recipe: Recipe, *, with_normalisation: bool) -> Recipe:
    step = -1 if with_normalisation else 1
    color: Color = "bgr" if recipe.color == "rgb" else "gray" if recipe.color == "gray" else "rgb"
    return replace(recipe, color=color, mean=recipe.mean[::step], std=recipe.std[::step])


def _spelled(recipe: Recipe, keys: Sequence[str]) -> str:
    return RecipeSettings(recipe.color, recipe.mean, recipe.std).as_options(keys)


def _found_nothing(assumed: Recipe, other: Recipe, keys: Sequence[str]) -> ModelError:
    first, second = _spelled(assumed, keys), _spelled(other, keys)
    return ModelError(
        f"The model does not state its recipe. It finds nothing in the {option('calib')} frames with `{first}`, and"
        f" something with `{second}`. Pass the second if the frames show what it segments, and otherwise the first."
    )
