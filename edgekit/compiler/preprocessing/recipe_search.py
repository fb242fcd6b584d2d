"""Measuring the parts of a recipe that neither the user nor the file states.

A model is most confident on input like that of its training, so candidate recipes are compared frame by frame.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample, Tensors
from edgekit.bundle import ModelSpec, Origin, Recipe
from edgekit.bundle.recipe import Fit
from edgekit.compiler.importer import SourceModel
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.preprocessing.recipe_defaults import NORMALISATIONS, build_recipes, standard_recipe
from edgekit.compiler.preprocessing.recipe_settings import RecipeSettings
from edgekit.errors import InferenceError, ModelError, option
from edgekit.progress import Progress
from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.task import CallOptions

CONFIDENT = 0.3
MOST_BOXES = 20

_OPTIONS = CallOptions(conf=0.1, max_det=MOST_BOXES)
_SHRINK = 0.8
_KEYS = ("color", "mean", "std", "fit")
_MOST_FRAMES = 96
_MOST_EMPTY_FRAMES = 24
_PATIENCE = 32  # frames, after which the search stops unless a candidate may yet beat the standard
_FIT_PATIENCE = 12  # fits differ little, so more frames seldom tell them apart
_ROUND = 4  # frames between decisions
_FEWEST_FRAMES = 12  # to eliminate a candidate whose score is not far below the best
_FEWEST_FRAMES_WITH_OBJECTS = 3  # to decide anything
_FAR_BELOW = 0.5  # a share of the best candidate's score
_SAME_OBJECT_IOU = 0.5
_SATURATED_CONFIDENCE, _SATURATED_SHARE = 0.9, 0.8
# Paired t statistics of the best candidate's scores against another's.
_T_ELIMINATE = 2.5
_T_ELIMINATE_AT_THE_END = 2.0  # when no frames are left
_T_ELIMINATE_STANDARD = 3.0
_T_DOUBT_STANDARD = 1.5
_T_NEGLIGIBLE = 1.0  # a lead over the standard that is not worth more frames


class Augmentation(NamedTuple):
    """A change to a frame, and what it does to boxes in normalised coordinates."""

    change_image: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]
    move_boxes: Callable[[Floats], Floats]

    def apply(self, images: Sample) -> Sample:
        """Return a sample with each of its frames changed."""
        return [self.change_image(image) for image in images]

    def ious(self, plain: Detections, augmented: Detections) -> Floats:
        """Return the IoU of each plain detection, once moved, with each augmented one. It is 0 across classes."""
        same_class = plain.class_id[:, None] == augmented.class_id
        return iou(self.move_boxes(plain.xyxy)[:, None], augmented.xyxy[None]) * same_class


def _shrunk(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Shrink a frame towards its top right corner, so that x and y move differently."""
    height, width = image.shape[:2]
    matrix = np.array([[_SHRINK, 0, (1 - _SHRINK) * width], [0, _SHRINK, 0]])
    return np.asarray(cv2.warpAffine(image, matrix, (width, height), borderValue=(114, 114, 114)), np.uint8)


SHRUNK = Augmentation(_shrunk, lambda boxes: _SHRINK * boxes + np.array((1 - _SHRINK, 0) * 2, np.float32))
MIRRORED = Augmentation(
    lambda image: image[:, ::-1], lambda boxes: np.abs(boxes[:, [2, 1, 0, 3]] - np.array((1, 0) * 2, "f"))
)


class CandidateRunner:
    """Runs a detector as if it had another spec. All specs share the network's one session."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def run(self, images: Sample, spec: ModelSpec) -> Tensors:
        """Return one sample's outputs under the spec's recipes, without a batch axis."""
        feed = replace(self.network, spec=spec).feed([images])
        return {name: tensor[0] for name, tensor in self.network.run_feed(feed).items()}

    def decode(self, outputs: Tensors, spec: ModelSpec, images: Sample) -> Detections:
        """Return the best detections, in normalised coordinates. Outputs that overflowed give none."""
        height, width = images[0].shape[:2]
        try:
            found = postprocess(outputs, spec, _OPTIONS, (width, height), self.network.decode)
        except InferenceError:
            return Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64))
        return replace(found, xyxy=(found.xyxy / ((width, height) * 2)).astype(np.float32))


class CompletedRecipe(NamedTuple):
    """Settings with a colour order, normalisation and fit, and where the added ones came from."""

    settings: RecipeSettings
    origins: dict[str, Origin]
    notes: list[str]


class Elimination(NamedTuple):
    """The result of comparing candidates for one setting."""

    left: list[RecipeSettings]  # those that no other clearly beat, the best first; none if the model finds too little
    standard_holds: bool  # the standard is among them, and no other is far enough ahead to doubt it


def complete_recipe(
    source: SourceModel, runner: CandidateRunner, known: RecipeSettings, samples: Samples, progress: Progress
) -> CompletedRecipe:
    """Measure what the frames show clearly, assume the family's standard for the rest, and ask where it has none."""
    spec = runner.network.spec
    origins: dict[str, Origin] = {}
    if all(image.channels == 1 for image in source.inputs) and not known.color:
        known, origins = RecipeSettings("gray").over(known), {"color": "read"}
    standard = standard_recipe(source, spec.head)
    if not (unknown := [key for key in _KEYS if key not in known.known]):
        return CompletedRecipe(known, origins, [])
    size = spec.recipes[0].width, spec.recipes[0].height

    def completed(candidate: RecipeSettings) -> RecipeSettings:
        # A candidate holds its channels in the order red, green, blue. The user's are in the model's order.
        chosen = candidate.over(standard)
        step = -1 if (known.color or chosen.color) == "bgr" else 1
        mean, std = (values and values[::step] for values in (chosen.mean, chosen.std))
        return known.over(RecipeSettings(mean=mean, std=std)).over(chosen)

    def spec_of(candidate: RecipeSettings) -> ModelSpec:
        return spec.with_recipes(build_recipes(source.inputs, completed(candidate), size))

    search, calib = PreprocessingSearch(runner, spec_of, samples, progress), option("calib")
    measured = search.measure(unknown, standard) if samples else RecipeSettings()
    settings = completed(measured)
    if missing := [key for key in unknown if key not in settings.known]:
        why = (
            f"the model finds too little in the {calib} frames to tell" if samples else "its family has no one standard"
        )
        raise ModelError(
            f"The model does not say which {_listed(missing)} it was trained with, and {why}. Pass {calib} with frames"
            f" that show what it detects, or give {_listed([option(key) for key in missing])}."
        )
    origins |= {key: "measured" if key in measured.known else "assumed" for key in unknown}
    notes = []
    if assumed := [key for key in unknown if key not in measured.known]:
        check = f"The {calib} frames show no clearly better one" if samples else f"{calib} frames would check this"
        options = settings.as_options(assumed)
        notes.append(f"The usual setting for this family is assumed, as the model states none: {options}. {check}.")
    return CompletedRecipe(settings, origins, notes)


class PreprocessingSearch:
    """Compares candidate recipes on the user's frames. Detections are cached, so that each recipe runs once a frame."""

    def __init__(
        self,
        runner: CandidateRunner,
        spec_of: Callable[[RecipeSettings], ModelSpec],
        samples: Samples,
        progress: Progress,
    ) -> None:
        self._runner, self._spec_of, self._samples, self._progress = runner, spec_of, samples, progress
        self._found: dict[tuple[tuple[Recipe, ...], int, bool], Detections] = {}

    def measure(self, unknown: list[str], standard: RecipeSettings) -> RecipeSettings:
        """Measure the unknown settings one at a time, the most important first, and return those that were clear."""
        measured = RecipeSettings()
        if keys := [key for key in ("mean", "std") if key in unknown]:
            usual, *others = (
                RecipeSettings(**{key: getattr(one, key) for key in keys}) for one in (standard, *NORMALISATIONS)
            )
            result = self.eliminate("Measuring the normalisation", [*dict.fromkeys(others)], usual, augment=True)
            if not result.left:
                return measured
            measured = _winner(result, keys)
        if "color" in unknown:
            colors = [RecipeSettings(color).over(measured) for color in ("rgb", "bgr")]
            result = self.eliminate("Measuring the colour order", colors, RecipeSettings(standard.color).over(measured))
            measured = _winner(result, ["color"]).over(measured)
        if "fit" in unknown:
            fits = [RecipeSettings(fit=fit).over(measured) for fit in get_args(Fit)]
            usual = RecipeSettings(fit=standard.fit).over(measured)
            left = self.eliminate("Measuring the fit", fits, usual, _FIT_PATIENCE).left
            # Where the two letterboxes tie and both beat stretching, either will do.
            won = left and (len(left) == 1 or usual not in left)
            if won and all(self._is_more_confident(left[0], fit) for fit in fits if fit not in left):
                measured = left[0]
        return measured

    def eliminate(
        self,
        stage: str,
        candidates: Sequence[RecipeSettings],
        standard: RecipeSettings,
        patience: int = _PATIENCE,
        *,
        augment: bool = False,
    ) -> Elimination:
        """Drop clearly worse candidates, on more and more frames, until one is left or the standard is safe.

        Too much contrast makes a network confident of boxes that hold nothing. With `augment`, a box counts only as
        far as it is found again in a shrunk copy of the frame, which those boxes are not.
        """
        left, total = list(candidates), min(len(self._samples), _MOST_FRAMES)
        lead, has_objects = 0.0, False
        for frames in [*range(_ROUND, total, _ROUND), total]:
            self._progress(stage, frames - 1, total)
            scores = {one: np.array([self._score(one, frame, augment) for frame in range(frames)]) for one in left}
            left.sort(key=lambda one: -scores[one].sum())
            best = scores[left[0]]
            if not (has_objects := int(np.count_nonzero(best > CONFIDENT)) >= _FEWEST_FRAMES_WITH_OBJECTS):
                if frames >= _MOST_EMPTY_FRAMES:
                    break
                continue
            left[1:] = [one for one in left[1:] if not _beats(best, scores[one], one == standard, frames == total)]
            lead = _paired_t(best, scores[standard]) if standard in left and frames >= _ROUND else 0.0
            if len(left) == 1 or (standard in left and frames >= patience and lead < _T_NEGLIGIBLE):
                break
        self._progress(stage, total, total)
        return Elimination(left if has_objects else [], standard in left and lead < _T_DOUBT_STANDARD)

    def _is_more_confident(self, candidate: RecipeSettings, other: RecipeSettings) -> bool:
        """Compare equal numbers of boxes. `_score` also rewards finding more, which a distorted image can cause."""
        scores = []
        for frame in range(min(len(self._samples), _FEWEST_FRAMES)):
            both = [self._detect(one, frame, shrunk=False).confidence for one in (candidate, other)]
            count = min(np.count_nonzero(confidence > CONFIDENT) for confidence in both)
            scores.append([np.linalg.norm(confidence[:count]) for confidence in both])
        return _paired_t(*np.transpose(scores)) >= _T_NEGLIGIBLE

    def _score(self, candidate: RecipeSettings, frame: int, augment: bool) -> float:
        """Return the L2 norm of a frame's confidences. Unlike their sum, it does not let crowded frames dominate."""
        found = self._detect(candidate, frame, shrunk=False)
        confidence = found.confidence
        if augment and len(found):
            again = self._detect(candidate, frame, shrunk=True)
            same = SHRUNK.ious(found, again) > _SAME_OBJECT_IOU
            confidence = np.minimum(confidence, (same * again.confidence).max(axis=1, initial=0))
            # Input far out of its range fills the list with saturated scores, and half of those boxes recur by chance.
            saturated = (found.confidence > _SATURATED_CONFIDENCE).sum() == MOST_BOXES
            if saturated and (confidence > _SATURATED_CONFIDENCE).mean() < _SATURATED_SHARE:
                return 0.0
        return float(np.linalg.norm(confidence))

    def _detect(self, candidate: RecipeSettings, frame: int, shrunk: bool) -> Detections:
        spec = self._spec_of(candidate)
        if (key := (spec.recipes, frame, shrunk)) not in self._found:
            images = SHRUNK.apply(self._samples[frame]) if shrunk else self._samples[frame]
            self._found[key] = self._runner.decode(self._runner.run(images, spec), spec, images)
        return self._found[key]


def _beats(best: np.ndarray, other: np.ndarray, is_standard: bool, at_the_end: bool) -> bool:
    if other.sum() < _FAR_BELOW * best.sum():
        return True
    if at_the_end and not is_standard and len(best) >= _ROUND:
        return _paired_t(best, other) >= _T_ELIMINATE_AT_THE_END
    threshold = _T_ELIMINATE_STANDARD if is_standard else _T_ELIMINATE
    return len(best) >= _FEWEST_FRAMES and _paired_t(best, other) >= threshold


def _paired_t(first: np.ndarray, second: np.ndarray) -> float:
    """Return the paired t statistic, damped so that a difference that rounding could make does not count."""
    gap = first - second
    return float(gap.mean() * np.sqrt(len(gap)) / (gap.std() + 0.01 * first.mean() + 1e-9))


def _winner(result: Elimination, keys: Sequence[str]) -> RecipeSettings:
    """Return the one candidate left, or nothing if the standard holds or the frames show too little. A tie raises."""
    if len(result.left) == 1:
        return result.left[0]
    if result.standard_holds or not result.left:
        return RecipeSettings()
    raise ModelError(
        f"The model does not state its recipe, and on the {option('calib')} frames it is about as confident with "
        + " as with ".join(f"`{candidate.as_options(keys)}`" for candidate in result.left)
        + ". Pass the one that it was trained with, or more frames that show what it detects."
    )


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
