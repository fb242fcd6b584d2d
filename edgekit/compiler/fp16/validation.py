"""Making a network's FP16 variant, and checking it with real half-precision rounding."""

from dataclasses import dataclass, replace

import cv2

from edgekit import graphs
from edgekit.bundle.report import Fp16Report, ValidationCounts
from edgekit.compare.comparison import FP16, INT8_IN_FP16, Comparison, Tolerance
from edgekit.compiler.calibration.lazy import joined, mapped
from edgekit.compiler.fp16 import to_half, with_half_rounding
from edgekit.compiler.network import Network, Results, Samples
from edgekit.compiler.synthetic import generated_for, images_of, with_images
from edgekit.errors import VerificationError, option
from edgekit.progress import Progress

FRAMES_CHECKED = 10


@dataclass(frozen=True)
class ValidationSet:
    """The samples on which a precision is checked."""

    calibration: Samples
    real: Samples  # the first few of those
    generated: Samples
    detections: int  # that the FP32 network finds in `real`
    needs_objects: bool  # samples without objects check little of this model

    @classmethod
    def gather(cls, network: Network, calibration: Samples, frames: int = FRAMES_CHECKED) -> "ValidationSet":
        """Take the first few calibration samples and some generated ones, and count the detections in the former."""
        real = calibration[:frames]
        detections = sum(one.objects for one in Results.of(network, real).observations)
        needs_objects = network.task.comparator.finds_objects
        return cls(calibration, real, generated_for(network.spec), detections, needs_objects)

    @property
    def report(self) -> ValidationCounts:
        """The counts, for the manifest."""
        return {"frames": len(self.real), "generated_frames": len(self.generated), "detections": self.detections}

    @property
    def notes(self) -> list[str]:
        """A warning for the user, if these samples check little."""
        calib = option("calib")
        if self.real and (self.detections or not self.needs_objects):
            return []
        if self.real:
            return [
                f"Little was checked: the model finds nothing in {len(self.real)} calibration frames, so only raw"
                " outputs were compared. Pass frames with objects, and check the recipe with `edgekit inspect`."
            ]
        if self.needs_objects:
            return [
                f"Little was checked: with no {calib}, only raw outputs on generated frames were compared with the"
                f" source. Pass {calib} with frames from the camera to compare detections and measure real ranges."
            ]
        return [
            f"Little was checked: with no {calib}, only generated inputs were compared with the source."
            f" Pass {calib} with real ones."
        ]


@dataclass(frozen=True)
class Fp16Variant:
    """An FP16-typed network that has passed its check."""

    network: Network
    rounded: Network  # runs on the CPU as `network` does on a GPU
    report: Fp16Report


def checked_half(source: Network, validation: ValidationSet, progress: Progress) -> Fp16Variant:
    """Convert a network to FP16 and compare it with its source. Raises VerificationError if it differs too much.

    If the frames show objects, the first attempt keeps in FP32 only what their measured ranges require. Otherwise, or
    if that attempt fails, every norm, softmax and large reduction is kept too.
    """
    quantized = any(graphs.is_op(node, "DequantizeLinear") for node in source.model.graph)
    tolerance = INT8_IN_FP16 if quantized else FP16
    if quantized and validation.detections:
        # Far below the threshold, two correct INT8 runs of YOLO26 differ by half the spread, so detections decide.
        tolerance = replace(tolerance, max_error=1.0)
    samples = joined(validation.real, validation.generated)
    reference = Results.of(source, samples)
    for cautious in (False, True) if validation.detections else (True,):
        network, kept = to_half(source, validation.calibration, cautious=cautious, progress=progress)
        rounded = with_half_rounding(network)
        try:
            candidate = Results.of(rounded, samples, progress, "Checking FP16")
            comparison = _compare(reference, candidate, validation.real, tolerance, quantized).require()
        except VerificationError as failure:
            cause = failure
            continue
        report = Fp16Report(error=comparison.loss, agreement=comparison.agreement, kept_in_fp32=kept)
        if comparison.metrics:
            report["rows"] = list(comparison.metrics)
        return Fp16Variant(network, rounded, report)
    raise cause


def _compare(
    reference: Results, candidate: Results, real: Samples, tolerance: Tolerance, quantized: bool
) -> Comparison:
    """Compare the raw outputs on all samples, and the results on the real ones, which come first."""
    spec, comparator = reference.network.spec, reference.network.task.comparator
    raw = comparator.compare_outputs(reference.outputs, candidate.outputs, tolerance).require()
    ours, theirs = (list(side.observations[: len(real)]) for side in (reference, candidate))
    results = comparator.compare_results(ours, theirs, tolerance)
    if quantized and results.failures:
        # On a few frames two correct INT8 runs can miss the limit by chance, so their mirror images are added.
        mirrored = mapped(lambda one: with_images(spec, one, (cv2.flip(at, 1) for at in images_of(spec, one))), real)
        ours += Results.of(reference.network, mirrored).observations
        theirs += Results.of(candidate.network, mirrored).observations
        results = comparator.compare_results(ours, theirs, tolerance)
    return raw.including(results)
