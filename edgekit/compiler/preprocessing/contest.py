"""Comparing recipes frame by frame. A model is surest of itself on input like that of its training."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from edgekit.bundle import ModelSpec, Recipe
from edgekit.compiler.network import Samples
from edgekit.compiler.preprocessing.settings import RecipeSettings
from edgekit.compiler.preprocessing.trials import CONFIDENT, MOST_BOXES, SHRUNK, CandidateRunner, overlaps
from edgekit.progress import Progress
from edgekit.tasks.detection.detections import Detections

_MOST_FRAMES = 96
_MOST_EMPTY_FRAMES = 24
_ROUND = 4  # frames between decisions
_FEWEST_FRAMES = 12  # for any but a gross difference
_FEWEST_SIGHTINGS = 3  # frames with a confident detection
_GROSS = 0.5  # of the leader's confidence
_SAME_OBJECT = 0.5  # IoU
_CERTAIN, _MOST = 0.9, 0.8
# Paired t statistics of the leader over another recipe.
_CLEAR = 2.5
_CLEAR_AT_THE_END = 2.0  # when no frames are left
_CLEAR_OF_STANDARD = 3.0
_DOUBTS_STANDARD = 1.5
_HOPELESS = 1.0  # a challenger that leads the standard by less than this is not worth more frames


class Outcome(NamedTuple):
    left: list[RecipeSettings]  # those that no other clearly beat, the surest first; none if the model finds too little
    standard_holds: bool  # it is among them, and no other is far enough ahead to doubt it


class PreprocessingSearch:
    """Keeps each recipe's detections, so that one that enters several races runs once."""

    def __init__(
        self,
        trials: CandidateRunner,
        spec_of: Callable[[RecipeSettings], ModelSpec],
        samples: Samples,
        progress: Progress,
    ) -> None:
        self._trials, self._spec_of, self._samples, self._progress = trials, spec_of, samples, progress
        self._found: dict[tuple[tuple[Recipe, ...], int, bool], Detections] = {}

    def race(
        self,
        stage: str,
        entrants: Sequence[RecipeSettings],
        standard: RecipeSettings,
        patience: int,
        *,
        twice: bool = False,
    ) -> Outcome:
        """Put out entrants until one is left. After `patience` frames, stop unless the standard is in danger.

        Too much contrast makes a network sure of boxes that hold nothing. With `twice`, a box counts only as far as
        it is found again when the frame shrinks, which those are not.
        """
        left, total = list(entrants), min(len(self._samples), _MOST_FRAMES)
        ahead, sightings = 0.0, 0
        for frames in [*range(_ROUND, total, _ROUND), total]:
            self._progress(stage, frames - 1, total)
            support = {one: np.array([self._support(one, frame, twice) for frame in range(frames)]) for one in left}
            left.sort(key=lambda one: -support[one].sum())
            best = support[left[0]]
            if (sightings := int(np.count_nonzero(best > CONFIDENT))) < _FEWEST_SIGHTINGS:
                if frames >= _MOST_EMPTY_FRAMES:
                    break
                continue
            left[1:] = [one for one in left[1:] if not _beats(best, support[one], one == standard, frames == total)]
            ahead = _lead(best, support[standard]) if standard in left and frames >= _ROUND else 0.0
            if len(left) == 1 or (standard in left and frames >= patience and ahead < _HOPELESS):
                break
        self._progress(stage, total, total)
        return Outcome(left if sightings >= _FEWEST_SIGHTINGS else [], standard in left and ahead < _DOUBTS_STANDARD)

    def is_surer(self, entrant: RecipeSettings, rival: RecipeSettings) -> bool:
        """Box for box. A race also rewards finding more, which a distorted picture can make a model do."""
        supports = []
        for frame in range(min(len(self._samples), _FEWEST_FRAMES)):
            both = [self._detections(one, frame, shrunk=False).confidence for one in (entrant, rival)]
            count = min(np.count_nonzero(confidence > CONFIDENT) for confidence in both)
            supports.append([np.linalg.norm(confidence[:count]) for confidence in both])
        return _lead(*np.transpose(supports)) >= _HOPELESS

    def _support(self, entrant: RecipeSettings, frame: int, twice: bool) -> float:
        """The root of the summed squares of the confidences, so that crowded frames do not outweigh the rest."""
        found = self._detections(entrant, frame, shrunk=False)
        confidence = found.confidence
        if twice and len(found):
            again = self._detections(entrant, frame, shrunk=True)
            same = overlaps(found, again, SHRUNK) > _SAME_OBJECT
            confidence = np.minimum(confidence, (same * again.confidence).max(axis=1, initial=0))
            # Input far out of its range fills the list with certain boxes, and half of those recur by chance.
            if (found.confidence > _CERTAIN).sum() == MOST_BOXES and (confidence > _CERTAIN).mean() < _MOST:
                return 0.0
        return float(np.linalg.norm(confidence))

    def _detections(self, entrant: RecipeSettings, frame: int, shrunk: bool) -> Detections:
        spec = self._spec_of(entrant)
        if (key := (spec.recipes, frame, shrunk)) not in self._found:
            self._found[key] = self._trials.detect(self._samples[frame], spec, SHRUNK if shrunk else None)
        return self._found[key]


def _beats(best: np.ndarray, other: np.ndarray, is_standard: bool, at_the_end: bool) -> bool:
    if other.sum() < _GROSS * best.sum():
        return True
    if at_the_end and not is_standard and len(best) >= _ROUND:
        return _lead(best, other) >= _CLEAR_AT_THE_END
    return len(best) >= _FEWEST_FRAMES and _lead(best, other) >= (_CLEAR_OF_STANDARD if is_standard else _CLEAR)


def _lead(first: np.ndarray, second: np.ndarray) -> float:
    """The paired t statistic. A difference that rounding could make is none."""
    gap = first - second
    return float(gap.mean() * np.sqrt(len(gap)) / (gap.std() + 0.01 * first.mean() + 1e-9))
