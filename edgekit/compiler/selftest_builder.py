"""Making a bundle's self-test: its frames, and each graph variant's expected results and limits.

Variants of one kind of arithmetic, float or INT8, are all right answers to each other, and so is a coarsely rounded
copy. The largest distance among those sets the limits. Known faults are then planted, and their results stored.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.bundle import ModelSpec
from edgekit.compare.output_summary import Distances, Summary, spreads_of
from edgekit.compare.selftest import ERROR_FLOOR, THRESHOLD, Expected, Reference, SelfTest, output_limit
from edgekit.compiler.coarse_rounding import with_coarse_rounding
from edgekit.compiler.frame_search import search_frames
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.synthetic import generated_frame, generated_tensors, saturated_frame, toned_like
from edgekit.errors import VerificationError
from edgekit.progress import Progress, silent
from edgekit.runtime.verification import LEAST_OBJECTS, Result, matching_scores, squared_distance
from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.task import CallOptions

Arithmetic = Literal["float", "int8", "dla"]

# TF32 and FP16 keep 10 bits. Two fewer, or four times their error, also covers sums that are accumulated in FP16.
# In INT8 any small change alters the rounding of all later layers, so a second copy is a second sample of that error.
_MANTISSA_BITS: dict[Arithmetic, tuple[int, ...]] = {"float": (8,), "int8": (8, 7), "dla": (8,)}
# A fault is recognisable if right runs' squared distance from it is this many times their distance from each other.
_DISTINCT = 1.5
_STARTS = 12
_PATTERNS = 2
_CLASS_FLOOR = 0.02
_CLEAR_SCORE = THRESHOLD + 0.05

_FRAME_FAULTS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "red and blue swapped": lambda frame: np.ascontiguousarray(frame[..., ::-1]),
    "the input halved": lambda frame: (frame / 2).astype(frame.dtype),
    "the input shifted right": lambda frame: np.roll(frame, 4, axis=1),
    "the input shifted down": lambda frame: np.roll(frame, 4, axis=0),
}


class _Simulated(NamedTuple):
    """What a network gives on one frame."""

    summary: Summary
    found: Detections | None


Run = Sequence[_Simulated]


@dataclass
class _Runs:
    """Of one kind of arithmetic."""

    variants: dict[str, Run] = field(default_factory=dict)  # by file
    others: list[Run] = field(default_factory=list)  # right too, and not in the bundle
    faulty: dict[str, Run] = field(default_factory=dict)  # the first variant's, on the patterns


class SelfTestBuilder:
    """Keeps only summaries, so that each network can be freed once it has been added."""

    def __init__(self, spec: ModelSpec, frames: Samples) -> None:
        self._spec, self._frames = spec, frames
        self._arithmetics: dict[Arithmetic, _Runs] = {}

    @classmethod
    def for_network(
        cls, network: Network, real: Samples = (), kept: Samples = (), progress: Progress = silent
    ) -> "SelfTestBuilder":
        """With generated frames, which take only their average colour and contrast from `real`, and with `kept`."""
        return cls(network.spec, [*_generated(network, real, progress), *(_shrunk(network.spec, one) for one in kept)])

    def add(self, files: Sequence[str], arithmetic: Arithmetic, simulated: Network) -> None:
        """`simulated` computes on the CPU what these graph files do on a device. With no files it only sets limits."""
        group = self._arithmetics.setdefault(arithmetic, _Runs())
        is_first, run = not group.variants, self._simulate(simulated, self._frames)
        if files:
            group.variants |= dict.fromkeys(files, run)
        else:
            group.others.append(run)
        if not is_first:
            simulated.unload()
            return
        for fault, change in self._faults():
            changed = [[change(frame) for frame in images] for images in self._frames[:_PATTERNS]]
            group.faulty[fault] = self._simulate(simulated, changed)
        simulated.unload()
        for bits in _MANTISSA_BITS[arithmetic]:
            coarse = with_coarse_rounding(simulated, bits)
            group.others.append(self._simulate(coarse, self._frames))
            coarse.unload()
            del coarse

    def build(self) -> SelfTest:
        runs = [run for one in self._arithmetics.values() for run in (*one.variants.values(), *one.others)]
        # FP16 is safe for real frames, and a generated one can still overflow it.
        usable = [frame for frame in range(len(self._frames)) if all(run[frame].summary.finite for run in runs)]
        if not usable:
            raise VerificationError(
                "The model gives NaN or infinite values on every generated input, so no self-test can be made."
                " Pass --calib and --keep-frames 2, or convert with --precision fp32."
            )
        references: dict[str, Reference] = {}
        for group in self._arithmetics.values():
            references |= self._references(group, usable)
        return SelfTest([self._frames[frame] for frame in usable], references)

    def _faults(self) -> Iterator[tuple[str, Callable[[NDArray[Any]], NDArray[Any]]]]:
        recipes = self._spec.recipes
        for fault, change in _FRAME_FAULTS.items():
            if recipes and not (fault.startswith("red") and all(recipe.color == "gray" for recipe in recipes)):
                yield fault, change

    def _simulate(self, network: Network, frames: Samples) -> Run:
        results = []
        for images in frames:
            outputs = network.run(images)
            summary, found = Summary.of(self._spec, outputs), None
            if self._spec.head and not network.decode and summary.finite:
                found = postprocess(outputs, self._spec, CallOptions(conf=THRESHOLD), images[0].shape[1::-1])
            results.append(_Simulated(summary, found))
        return results

    def _references(self, group: _Runs, frames: Sequence[int]) -> dict[str, Reference]:
        runs = [[run[frame] for frame in frames] for run in (*group.variants.values(), *group.others)]
        spreads = spreads_of([one.summary for one in runs[0]])
        limits = _limits(runs, spreads)
        objects = [_clear_objects([one.found for one in frame]) for frame in zip(*runs, strict=True)]

        def expected(run: Run, faults: Sequence[str]) -> list[Expected]:
            faulty = [
                {one: group.faulty[one][frame].summary for one in faults if frame < _PATTERNS} for frame in frames
            ]
            return [Expected(one.summary, limits[at], *objects[at], faulty[at]) for at, one in enumerate(run)]

        # A fault must also exceed the floor of the limits. Among few values, rounding can point towards it by chance.
        floors = [(ERROR_FLOOR / limit) ** 2 for one in limits[:_PATTERNS] for limit in one.outputs.values()]
        least = np.mean(floors) + 16 / sum(values.size for values in runs[0][0].summary.outputs.values())

        def is_recognisable(fault: str) -> bool:
            for reference, other in permutations(runs, 2):
                pairs = zip(expected(reference, [fault]), other, strict=True)
                results = [Result(one, simulated.summary, None) for one, simulated in pairs]
                rounding = squared_distance(results, spreads)
                if not max(_DISTINCT * rounding, least) < squared_distance(results, spreads, fault) < np.inf:
                    return False
            return True

        known = list(filter(is_recognisable, group.faulty))
        not_checked = list(self._without_objects(sum(len(xyxy) for xyxy, _ in objects)))
        if missed := [fault for fault in group.faulty if fault not in known]:
            not_checked.append(f"faults that change this network no more than rounding does: {', '.join(missed)}")
        return {
            file: Reference(expected(run, known), not_checked) for file, run in zip(group.variants, runs, strict=False)
        }

    def _without_objects(self, objects: int) -> Iterator[str]:
        if self._spec.task == "detect" and not self._spec.head:
            yield "detections, since the model has a decode function of its own"
        elif self._spec.task == "detect" and objects < LEAST_OBJECTS:
            yield (
                "detections, since the model finds too few clear objects in the test frames."
                " Convert with --calib and --keep-frames to add frames of your own"
            )


def _generated(network: Network, real: Samples, progress: Progress) -> list[Sample]:
    """Patterns of the input's own size, on which faults show most; for a detector, also frames with objects."""
    spec = network.spec
    if spec.tensors:
        return generated_tensors(spec.tensors)
    inputs, width, height = len(spec.recipes), spec.recipes[0].width, spec.recipes[0].height

    def samples(draw: Callable[[int, int, int], NDArray[np.uint8]], sizes: Sequence[tuple[int, int]]) -> list[Sample]:
        """Every second one is toned like the real frames, whose range INT8 is calibrated for."""
        drawn: list[Sample] = [
            [draw(case * inputs + one, *size) for one in range(inputs)] for case, size in enumerate(sizes)
        ]
        if real:
            drawn[1::2] = toned_like(drawn[1::2], real)
        return drawn

    patterns = samples(saturated_frame, [(width, height)] * _PATTERNS)
    if spec.task != "detect":
        return patterns
    # Wide and tall, and smaller than the input, so that resizing and both kinds of padding are tested.
    wide, tall = (round(0.8 * width), round(0.6 * height)), (round(0.6 * width), round(0.8 * height))
    starts = samples(generated_frame, [wide, wide, tall, tall] * (_STARTS // 4))
    return [*patterns, *search_frames(network, starts, progress)]


def _shrunk(spec: ModelSpec, images: Sample) -> Sample:
    """A large frame is stored at the size at which the network sees it."""
    if spec.tensors:
        return images
    sizes = [recipe.place(*frame.shape[1::-1])[2:] for frame, recipe in zip(images, spec.recipes, strict=True)]
    return [
        cv2.resize(frame, size) if size[0] < frame.shape[1] else frame
        for frame, size in zip(images, sizes, strict=True)
    ]


def _limits(runs: Sequence[Run], spreads: dict[str, float]) -> list[Distances]:
    """For each frame. One on which the runs agree by luck gets the limits of a typical frame."""
    distances = [
        [Distances.between(first.summary, second.summary, spreads) for first, second in combinations(frame, 2)]
        for frame in zip(*runs, strict=True)
    ]

    def largest(measure: Callable[[Distances], Any]) -> NDArray[Any]:
        by_frame = np.array([[measure(pair) for pair in frame] for frame in distances]).max(axis=1)
        return np.maximum(by_frame, np.median(by_frame, axis=0))

    first = runs[0][0].summary
    errors = dict(zip(spreads, largest(lambda pair: [pair.outputs[name] for name in spreads]).T, strict=True))
    classes = largest(lambda pair: pair.classes.max(axis=1, keepdims=True, initial=0))
    # The largest of many differences varies more than their mean does.
    classes = ((_margin(first.classes.shape[1]) + 1) * classes + _CLASS_FLOOR).astype(np.float32)
    return [
        Distances(
            {name: output_limit(float(errors[name][frame]), _margin(first.outputs[name].size)) for name in spreads},
            classes[frame],
        )
        for frame in range(len(distances))
    ]


def _margin(values: int) -> float:
    """Twice the measured error, and more where it was measured on so few values that chance matters."""
    return 2 + 4 / max(values, 1) ** 0.5


def _clear_objects(runs: Sequence[Detections | None]) -> tuple[Floats, NDArray[np.int64]]:
    """Those that every run finds, with scores further above the threshold than they are apart."""
    found = [one for one in runs if one is not None]
    if not found:
        return np.empty((0, 4), np.float32), np.empty(0, np.int64)
    xyxy, class_id = found[0].xyxy, found[0].class_id
    scores = np.array([matching_scores(xyxy, class_id, one) for one in found])
    clear = scores.min(axis=0) - np.ptp(scores, axis=0) > _CLEAR_SCORE
    return xyxy[clear], class_id[clear]
