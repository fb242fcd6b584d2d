"""What a self-test stores: frames, and for each graph variant what it gives on them and how far it may stray."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.bundle import Bundle, Manifest
from edgekit.compare.output_summary import Distances, Summary
from edgekit.tasks.detection.decode import Floats

SELF_TEST_FILE = "selftest.npz"


THRESHOLD = 0.25  # the score above which an engine must find the expected objects

ERROR_FLOOR = 0.005  # for differences that convert does not simulate, such as a GPU's own exponential
_BETTER_THAN_A_CONSTANT = 0.9  # an engine that gives a constant is off by the whole spread
_LARGEST_TF32_ERROR = 0.03  # among the detectors on which it was simulated
_INDEX = "index"


@dataclass(frozen=True)
class Expected:
    """Of one graph variant on one frame."""

    summary: Summary
    limits: Distances
    xyxy: Floats  # the objects that a right engine finds
    class_id: NDArray[np.int64]
    faulty: dict[str, Summary] = field(default_factory=dict)  # what it gives with each of some known faults


@dataclass(frozen=True)
class Reference:
    """Of one graph variant, from its simulation on the CPU."""

    frames: Sequence[Expected]
    not_checked: Sequence[str] = ()


@dataclass(frozen=True)
class SelfTest:
    images: Sequence[Sample]
    references: dict[str, Reference]  # by the graph's file

    def to_bytes(self) -> bytes:
        """An .npz file of the arrays, with the rest as JSON in which each array's name stands for it."""
        arrays: dict[str, Any] = {}
        names: dict[int, str] = {}

        def name_of(array: NDArray[Any]) -> str:
            arrays[names.setdefault(id(array), str(len(names)))] = array
            return names[id(array)]

        arrays[_INDEX] = np.frombuffer(msgspec.json.encode(self, enc_hook=name_of), np.uint8)
        file = io.BytesIO()
        np.savez_compressed(file, **arrays)
        return file.getvalue()

    @classmethod
    def read(cls, bundle: Bundle) -> "SelfTest":
        with np.load(io.BytesIO(bundle.read(SELF_TEST_FILE))) as arrays:
            if bundle.manifest.format_version == 1:
                return _from_format_1(arrays, bundle.manifest)
            return msgspec.json.decode(arrays[_INDEX].tobytes(), type=cls, dec_hook=lambda _, name: arrays[name])


def output_limit(rounding_error: float, margin: float = 2) -> float:
    """How far an output may be off, if right engines are known to differ by this share of its spread."""
    return min(margin * rounding_error + ERROR_FLOOR, max(_BETTER_THAN_A_CONSTANT, 1.5 * rounding_error))


def _from_format_1(arrays: Any, manifest: Manifest) -> SelfTest:
    """That format holds only the FP32 network's outputs, and each variant's distance from them."""
    names, inputs = arrays["names"].tolist(), int(arrays["inputs"])
    width = inputs + len(names)
    cases = [[arrays[f"{case}.{i}"] for i in range(width)] for case in range((len(arrays) - 2) // width)]
    summaries = [Summary.of(manifest.spec, dict(zip(names, case[inputs:], strict=True))) for case in cases]
    # TF32 rounds no more than FP16 does.
    tf32_error = next((graph.error for graph in manifest.graphs if graph.precision == "fp16"), _LARGEST_TF32_ERROR)
    not_checked = ["detections and single classes, which a bundle of format 1 does not record. Convert the model again"]
    references = {}
    for graph in manifest.graphs:
        limit = output_limit(max(graph.error, tf32_error))
        limits = Distances(dict.fromkeys(names, limit), np.full((len(summaries[0].classes), 1), np.inf, np.float32))
        frames = [Expected(one, limits, np.empty((0, 4), np.float32), np.empty(0, np.int64)) for one in summaries]
        references[graph.file] = Reference(frames, not_checked if manifest.spec.task == "detect" else ())
    return SelfTest([case[:inputs] for case in cases], references)
