"""Settling the parts of a recipe that neither the user nor the file states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from edgekit.bundle import ModelSpec, Origin
from edgekit.bundle.recipe import Fit
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Samples
from edgekit.compiler.preprocessing.contest import Outcome, PreprocessingSearch
from edgekit.compiler.preprocessing.settings import RecipeSettings
from edgekit.compiler.preprocessing.standards import NORMALISATIONS, in_color, recipes_for, standard_for
from edgekit.compiler.preprocessing.trials import CandidateRunner
from edgekit.errors import ModelError
from edgekit.progress import Progress

_PATIENCE = 32  # frames
_FIT_PATIENCE = 12  # fits differ little, so more frames seldom settle them
_KEYS = ("color", "mean", "std", "fit")


@dataclass(frozen=True)
class Settled:
    settings: RecipeSettings
    origins: dict[str, Origin]
    notes: list[str]


def settle_recipe(
    source: SourceModel,
    trials: CandidateRunner,
    spec: ModelSpec,
    known: RecipeSettings,
    samples: Samples,
    progress: Progress,
) -> Settled:
    """Measure what the frames show clearly, assume the family's standard for the rest, and ask where it has none."""
    origins: dict[str, Origin] = {}
    if all(image.channels == 1 for image in source.inputs) and not known.color:
        known, origins = RecipeSettings("gray").over(known), {"color": "read"}
    standard = standard_for(source, spec.head)
    if not (unknown := [key for key in _KEYS if key not in known.known]):
        return Settled(known, origins, [])
    size = spec.recipes[0].width, spec.recipes[0].height

    def completed(choice: RecipeSettings) -> RecipeSettings:
        """Choices hold their channels in the order red, green, blue; the user's are in the model's order."""
        chosen = choice.over(standard)
        return known.over(in_color(chosen, known.color or chosen.color)).over(chosen)

    def spec_of(choice: RecipeSettings) -> ModelSpec:
        return spec.with_recipes(recipes_for(source.inputs, completed(choice), size))

    measured = (
        _measure(PreprocessingSearch(trials, spec_of, samples, progress), unknown, standard)
        if samples
        else RecipeSettings()
    )
    settings = completed(measured)
    if missing := [key for key in unknown if key not in settings.known]:
        why = (
            "the model finds too little in the --calib frames to tell" if samples else "its family has no one standard"
        )
        raise ModelError(
            f"The model does not say which {_listed(missing)} it was trained with, and {why}. Pass --calib with frames"
            f" that show what it detects, or give {_listed([f'--{key}' for key in missing])}."
        )
    origins |= {key: "measured" if key in measured.known else "assumed" for key in unknown}
    notes = []
    if assumed := [key for key in unknown if key not in measured.known]:
        check = "The --calib frames show no clearly better one" if samples else "--calib frames would check this"
        options = _as_options(settings, assumed)
        notes.append(f"The usual setting for this family is assumed, as the model states none: {options}. {check}.")
    return Settled(settings, origins, notes)


def _measure(contest: PreprocessingSearch, unknown: list[str], standard: RecipeSettings) -> RecipeSettings:
    """One question at a time, the one that matters most first. The result holds only what was clear."""
    measured = RecipeSettings()
    if open_keys := [key for key in ("mean", "std") if key in unknown]:
        usual, *scales = (
            RecipeSettings(**{key: getattr(one, key) for key in open_keys}) for one in (standard, *NORMALISATIONS)
        )
        outcome = contest.race("Measuring the normalisation", [*dict.fromkeys(scales)], usual, _PATIENCE, twice=True)
        if not outcome.left:
            return measured
        measured = _decided(outcome, open_keys)
    if "color" in unknown:
        colors = [RecipeSettings(color).over(measured) for color in ("rgb", "bgr")]
        usual = RecipeSettings(standard.color).over(measured)
        outcome = contest.race("Measuring the colour order", colors, usual, _PATIENCE)
        measured = _decided(outcome, ["color"]).over(measured)
    if "fit" in unknown:
        fits = [RecipeSettings(fit=fit).over(measured) for fit in get_args(Fit)]
        usual = RecipeSettings(fit=standard.fit).over(measured)
        outcome = contest.race("Measuring the fit", fits, usual, _FIT_PATIENCE)
        # Where the two letterboxes tie and both beat stretching, either will do.
        won = outcome.left and (len(outcome.left) == 1 or usual not in outcome.left)
        if won and all(contest.is_surer(outcome.left[0], fit) for fit in fits if fit not in outcome.left):
            measured = outcome.left[0]
    return measured


def _decided(outcome: Outcome, keys: Sequence[str]) -> RecipeSettings:
    """The clear winner; nothing if the standard holds or the frames show too little; otherwise a question."""
    if len(outcome.left) == 1:
        return outcome.left[0]
    if outcome.standard_holds or not outcome.left:
        return RecipeSettings()
    raise ModelError(
        "The model does not state its recipe, and on the --calib frames it is about as sure of itself with "
        + " as with ".join(f"`{_as_options(entrant, keys)}`" for entrant in outcome.left)
        + ". Pass the one that it was trained with, or more frames that show what it detects."
    )


def _as_options(settings: RecipeSettings, keys: Sequence[str]) -> str:
    values = (settings.known[key] for key in keys)
    texts = (value if isinstance(value, str) else ",".join(f"{number:g}" for number in value) for value in values)
    return " ".join(f"--{key} {text}" for key, text in zip(keys, texts, strict=True))


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
