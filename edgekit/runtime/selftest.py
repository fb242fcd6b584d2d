"""A bundle's self-test: stored frames, the source model's outputs on them, and how far a run may stray."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Tensors
from edgekit.bundle import Bundle, Graph, Spec
from edgekit.errors import VerificationError

if TYPE_CHECKING:
    from edgekit.runtime.pipeline import Pipeline

SELF_TEST_FILE = "selftest.npz"

Images = Sequence[NDArray[Any]]
"""A BGR or grey image for each of the network's inputs or, for an Engine, a tensor without its batch axis."""

# What kernels that sum in another order, or in TF32, add to the error that convert can measure.
_ERROR_FLOOR = 0.005
# An engine that gives a constant is off by the whole spread, and must fail however coarse its INT8 graph is.
_BETTER_THAN_A_CONSTANT = 0.9


@dataclass(frozen=True)
class Verdict:
    error: float

    def __str__(self) -> str:
        return f"PASS: the outputs are within {self.error:.2%} of the expected ones"


@dataclass(frozen=True)
class SelfTest:
    images: Sequence[Images]
    expected: Sequence[Tensors]  # for each entry of `images`, the FP32 outputs without a batch axis

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {"names": np.array(list(self.expected[0])), "inputs": len(self.images[0])}
        for case, (images, outputs) in enumerate(zip(self.images, self.expected, strict=True)):
            stored = [*images, *(_compact(outputs[name]) for name in self.expected[0])]
            arrays |= {f"{case}.{index}": array for index, array in enumerate(stored)}
        file = io.BytesIO()
        np.savez_compressed(file, **arrays)
        return file.getvalue()

    @classmethod
    def read(cls, bundle: Bundle) -> "SelfTest":
        with np.load(io.BytesIO(bundle.read(SELF_TEST_FILE))) as arrays:
            names, inputs = arrays["names"].tolist(), int(arrays["inputs"])
            width = inputs + len(names)
            cases = [[arrays[f"{case}.{i}"] for i in range(width)] for case in range((len(arrays) - 2) // width)]
        return cls([case[:inputs] for case in cases], [dict(zip(names, case[inputs:], strict=True)) for case in cases])

    def error(self, spec: Spec, run: Callable[[Images], Tensors]) -> float:
        """The worst output's error over all frames. `run` gives raw outputs without a batch axis."""
        return output_error(spec, self.expected, [run(images) for images in self.images])

    def check(self, spec: Spec, graph: Graph, pipeline: "Pipeline") -> Verdict:
        """The verdict, if the error is within twice what convert measured for this graph."""
        error, allowed = self.error(spec, pipeline.raw_outputs), 2 * graph.error + _ERROR_FLOOR
        allowed = min(allowed, max(_BETTER_THAN_A_CONSTANT, 1.1 * graph.error))
        if not error <= allowed:
            raise VerificationError(
                f"{graph.file} does not reproduce the source model here: its outputs are off by {error:.2%} of their"
                f" spread, and {allowed:.2%} is allowed. Convert again with a higher --precision."
            )
        return Verdict(error)


def output_error(spec: Spec, expected: Sequence[Tensors], actual: Sequence[Tensors]) -> float:
    """The largest root-mean-square error of any output, as a share of that output's spread. NaN counts as infinite."""
    # Queries come out of a top-k inside the network, whose order the smallest rounding changes.
    unordered = {
        span.output: span
        for level in (spec.head.levels if spec.head and spec.head.iou is None else ())
        if spec.head and level.rows == 1
        for span, _ in spec.head.spans(level)
    }
    worst = 0.0
    for name in expected[0]:
        ours, theirs = (np.stack([outputs[name] for outputs in run]).astype(np.float64) for run in (expected, actual))
        if name in unordered:
            cells_axis = -2 if unordered[name].channels_last else -1
            ours, theirs = np.sort(ours, cells_axis), np.sort(theirs, cells_axis)
        if not np.isfinite(theirs).all():
            return float("inf")
        # A level that never fires is nearly constant, far below any threshold: rounding would dwarf its spread.
        spread = max(ours.std(), 0.1 * np.abs(ours).mean(), 1e-6)
        worst = max(worst, float(np.sqrt(np.mean(np.square(ours - theirs))) / spread))
    return worst


def _compact(tensor: NDArray[Any]) -> NDArray[Any]:
    """Half precision, where its rounding is far below the error floor."""
    fits = tensor.dtype == np.float32 and np.abs(tensor).max() < min(1e4, 8 * tensor.std())
    return tensor.astype(np.float16) if fits else tensor
