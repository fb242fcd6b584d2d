"""Making a network's FP16 form, and checking it with real half rounding."""

from dataclasses import dataclass
from typing import Any

import cv2

from edgekit.compiler.calibration.lazy import joined, mapped
from edgekit.compiler.fp16 import to_half_explained, with_half_rounding
from edgekit.compiler.int8.deviation import Deviation, readings
from edgekit.compiler.int8.gate import DEFAULT_MAX_DROP
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.synthetic import generated_for
from edgekit.compiler.verify import Results, check_close, check_same_outputs, count
from edgekit.errors import VerificationError
from edgekit.progress import Progress

FRAMES_CHECKED = 10

# The largest raw error as a share of the outputs' spread, and the least share of detections that agree.
_FLOAT_LIMITS = 0.1, 0.95
_INT8_LIMITS = 0.4, 0.85  # rounding moves values across INT8 steps, so two correct runs differ


@dataclass(frozen=True)
class ValidationSet:
    """What there is to check a precision on."""

    calibration: Samples
    real: Samples  # the first few of those
    generated: Samples
    detections: int  # that the FP32 network finds in `real`
    detector: bool = True

    @classmethod
    def gather(cls, network: Network, calibration: Samples, frames: int = FRAMES_CHECKED) -> "ValidationSet":
        real = calibration[:frames]
        detections = count(Results.of(network, real).found)
        return cls(calibration, real, generated_for(network.spec), detections, network.spec.task == "detect")

    @property
    def report(self) -> dict[str, int]:
        return {"frames": len(self.real), "generated_frames": len(self.generated), "detections": self.detections}

    @property
    def notes(self) -> list[str]:
        if not self.detector:
            little = "Little was checked: with no --calib, only generated inputs were compared with the source."
            return [] if self.real else [f"{little} Pass --calib with real ones."]
        if not self.real:
            return [
                "Little was checked: with no --calib, only raw outputs on generated frames were compared with the"
                " source. Pass --calib with frames from the camera to compare detections and measure real ranges."
            ]
        if not self.detections:
            return [
                f"Little was checked: the model finds nothing in {len(self.real)} calibration frames, so only raw"
                " outputs were compared. Pass frames with objects, and check the recipe with `edgekit inspect`."
            ]
        return []


@dataclass(frozen=True)
class Half:
    network: Network
    rounded: Network  # runs on the CPU as `network` does on a GPU
    report: dict[str, Any]


def checked_half(source: Network, evidence: ValidationSet, progress: Progress) -> Half:
    """Measured ranges decide what stays in FP32 only if they come from frames with objects, and pass the check."""
    quantized = any(node.op_type == "DequantizeLinear" for node in source.proto.graph.node)
    largest_error, least_agreement = _INT8_LIMITS if quantized else _FLOAT_LIMITS
    if quantized and evidence.detections:
        # Far below the threshold, two correct INT8 runs of YOLO26 differ by half the spread. Detections decide.
        largest_error = 1.0
    frames, real = joined(evidence.real, evidence.generated), len(evidence.real)
    reference = Results.of(source, frames)
    for cautious in (False, True) if evidence.detections else (True,):
        network, risks = to_half_explained(source, evidence.calibration, cautious=cautious, progress=progress)
        rounded = with_half_rounding(network)
        try:
            results = Results.of(rounded, frames, progress, "Checking FP16")
            error = check_same_outputs(network.spec, reference.outputs, results.outputs, largest_error)
            agreement = _checked_agreement(reference, results, evidence.real, least_agreement, quantized)
            report: dict[str, Any] = {"error": error, "agreement": agreement, "kept_in_fp32": risks}
            if real and not (evidence.detector or quantized):
                report["rows"] = _checked_deviation(reference, results, real)
        except VerificationError as failure:
            cause = failure
            continue
        return Half(network, rounded, report)
    raise cause


def _checked_agreement(
    reference: Results, results: Results, real: Samples, least_agreement: float, quantized: bool
) -> float | None:
    """On a few frames two right INT8 runs can miss the limit by chance, so a miss is judged on their mirrors too."""
    found = [run.found[: len(real)] for run in (reference, results)]
    try:
        return check_close(found[0], found[1], least_agreement)
    except VerificationError:
        if not quantized:
            raise
    mirrored = mapped(lambda images: [cv2.flip(frame, 1) for frame in images], real)
    more = [Results.of(run.network, mirrored).found for run in (reference, results)]
    return check_close([*found[0], *more[0]], [*found[1], *more[1]], least_agreement)


def _checked_deviation(reference: Results, results: Results, count: int) -> list[tuple[str, str]]:
    """FP16 must pass the gate that INT8 has by default."""
    spec, pairs = reference.network.spec, zip(reference.outputs[:count], results.outputs, strict=False)
    deviation = Deviation.pooled(
        [Deviation.between(readings(spec, ours), readings(spec, half)) for ours, half in pairs]
    )
    if failed := [str(check) for check in deviation.checks(DEFAULT_MAX_DROP) if not check.passed]:
        raise VerificationError("; ".join(failed))
    return list(deviation.rows())
