"""Running a bundle's self-test on a loaded network, and its verdict."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle import GraphVariant, ModelSpec
from edgekit.compare.output_summary import Distances, Summary, spreads_of
from edgekit.compare.selftest import THRESHOLD, Expected, SelfTest
from edgekit.errors import VerificationError
from edgekit.runtime.frames import describe_sample
from edgekit.runtime.inference import Pipeline
from edgekit.tasks.detection.decode import Floats
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.nms import iou
from edgekit.tasks.task import CallOptions

ADVICE = (
    "The network computes something else here than it did at convert."
    " Run `edgekit doctor`, or convert again with a higher --precision."
)
LEAST_OBJECTS = 2  # one missed object can be chance, so a single one shows nothing

_SAME_OBJECT_IOU = 0.5
_CLASSES_NAMED = 3


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    text: str


@dataclass(frozen=True)
class Verdict:
    checks: tuple[Check, ...]  # the most telling first
    not_checked: tuple[str, ...]
    error: float  # the largest of any output on any frame, as a share of the output's spread

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def headline(self) -> str:
        failed = "; ".join(check.text for check in self.checks if not check.passed)
        return f"FAIL: {failed}" if failed else f"PASS: {self.checks[0].text}"

    def __str__(self) -> str:
        return ". ".join([self.headline, *(f"Not checked: {what}" for what in self.not_checked)])

    def require(self) -> "Verdict":
        """Raise VerificationError unless it passed."""
        if not self.passed:
            raise VerificationError(f"Self-test {self.headline}. {ADVICE}")
        return self


class Result(NamedTuple):
    """What a network gave for one frame."""

    expected: Expected
    summary: Summary
    found: Detections | None


def run_self_test(
    self_test: SelfTest, spec: ModelSpec, graph: GraphVariant, pipeline: Pipeline[Any], detect: bool = True
) -> Verdict:
    """Run each frame alone, and then in full batches. `detect=False` is for a pipeline with the user's own decoding."""
    reference, count = self_test.references[graph.file], len(self_test.images)
    samples = [describe_sample(images, spec.inputs) for images in self_test.images]
    spreads = spreads_of([one.summary for one in reference.frames])
    detect = detect and sum(len(one.xyxy) for one in reference.frames) >= LEAST_OBJECTS

    def run(frames: Sequence[int]) -> Iterator[Result]:
        batch = [samples[frame] for frame in frames]
        summaries = [Summary.of(spec, outputs) for outputs in pipeline.run_raw(batch)]
        # Decoding raises on NaN, which the check of the outputs reports better.
        decodes = detect and all(summary.finite for summary in summaries)
        found = pipeline.run(batch, CallOptions(conf=THRESHOLD)) if decodes else None
        for row, frame in enumerate(frames):
            yield Result(reference.frames[frame], summaries[row], found[row] if found else None)

    alone = [result for frame in range(count) for result in run([frame])]
    checks, error = compare(spec, alone, spreads)
    if spec.batch > 1:
        together = [result for frames in _full_batches(spec.batch, count) for result in run(frames)]
        batch_checks, batch_error = compare(spec, together, spreads)
        checks, error = [*checks, _check_batch(spec, batch_checks)], max(error, batch_error)
    return Verdict(tuple(checks), tuple(reference.not_checked), error)


def compare(spec: ModelSpec, results: Sequence[Result], spreads: dict[str, float]) -> tuple[list[Check], float]:
    """The checks that these results allow, and their largest error."""
    distances = [Distances.between(one.expected.summary, one.summary, spreads) for one in results]
    pairs = [(measured, one.expected.limits) for measured, one in zip(distances, results, strict=True)]
    checks = [*_check_detections(results), _check_outputs(pairs), *_check_classes(spec, pairs)]
    checks += _check_known_faults(results, spreads)
    return checks, max(error for one in distances for error in one.outputs.values())


def matching_scores(xyxy: Floats, class_id: NDArray[np.int64], found: Detections) -> Floats:
    """For each object, the best score among the detections of its class that overlap it, or 0."""
    same = (iou(xyxy[:, None], found.xyxy) >= _SAME_OBJECT_IOU) & (class_id[:, None] == found.class_id)
    return np.max(same * found.confidence, axis=1, initial=0)


def squared_distance(results: Sequence[Result], spreads: dict[str, float], fault: str | None = None) -> float:
    """The mean squared distance, in units of the limits, from what this fault gives or else from what is right.

    Only the frames on which faults were simulated count.
    """
    shares = []
    for expected, summary, _ in results:
        if expected.faulty:
            errors = Distances.between(expected.faulty[fault] if fault else expected.summary, summary, spreads).outputs
            shares += [error / expected.limits.outputs[name] for name, error in errors.items()]
    return float(np.mean(np.square(shares))) if shares else 0.0


def _full_batches(size: int, frames: int) -> Iterator[list[int]]:
    """Row n gets the frames that n's digits name, so that any two rows have different frames in some batch."""
    for place in range(math.ceil(math.log(size, max(frames, 2)))):
        yield [row // frames**place % frames for row in range(size)]


def _check_detections(results: Sequence[Result]) -> Iterator[Check]:
    scores = [
        matching_scores(one.expected.xyxy, one.expected.class_id, one.found) for one in results if one.found is not None
    ]
    if (total := sum(map(len, scores))) >= LEAST_OBJECTS:
        matched = sum(np.count_nonzero(one) for one in scores)
        # In INT8, rounding can hand an object to another class or box. The other checks find the finer faults.
        yield Check("detections", bool(2 * matched >= total), f"{matched} of {total} test detections match")


def _check_outputs(pairs: Sequence[tuple[Distances, Distances]]) -> Check:
    errors = [(error, limits.outputs[name], name) for one, limits in pairs for name, error in one.outputs.items()]
    error, limit, name = max(errors, key=lambda entry: entry[0] / entry[1])
    if math.isinf(error):
        return Check("outputs", False, f"the output {name!r} holds NaN or infinite values")
    if error <= limit:
        return Check("outputs", True, f"the outputs match on {len(pairs)} test inputs")
    return Check("outputs", False, f"the output {name!r} is off by {error:.1%}, and rounding explains {limit:.1%}")


def _check_classes(spec: ModelSpec, pairs: Sequence[tuple[Distances, Distances]]) -> Iterator[Check]:
    if not pairs[0][0].classes.size or np.isinf(pairs[0][1].classes).all():
        return
    excess = np.max([(one.classes / limits.classes).max(axis=0) for one, limits in pairs], axis=0)
    wrong = [index for index in np.argsort(-excess, kind="stable") if excess[index] > 1]
    kind = "classes" if spec.head or spec.maps else "channels"
    if not wrong:
        yield Check("classes", True, f"the scores of {len(excess)} of {len(excess)} {kind} match")
        return
    names = [spec.names[index] if len(spec.names) == len(excess) else str(index) for index in wrong[:_CLASSES_NAMED]]
    listed = ", ".join(names + ["..."] * (len(wrong) > len(names)))
    yield Check("classes", False, f"the scores of {len(wrong)} of {len(excess)} {kind} are wrong ({listed})")


def _check_known_faults(results: Sequence[Result], spreads: dict[str, float]) -> Iterator[Check]:
    """INT8's rounding can be as large as a fault. But it has no direction, so it takes no engine closer to one."""
    faults = dict.fromkeys(fault for one in results for fault in one.expected.faulty)
    if faults:
        nearest = min([None, *faults], key=lambda fault: squared_distance(results, spreads, fault))
        if nearest:
            yield Check("known faults", False, f"the outputs are closer to those with {nearest} than to the right ones")
        else:
            yield Check("known faults", True, f"the outputs resemble none of {len(faults)} known faults")


def _check_batch(spec: ModelSpec, checks: Sequence[Check]) -> Check:
    if all(check.passed for check in checks):
        return Check("batch", True, f"every row of a batch of {spec.batch} matches")
    failures = "; ".join(check.text for check in checks if not check.passed)
    return Check("batch", False, f"in a batch of {spec.batch}, {failures}")
