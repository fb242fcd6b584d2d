"""The comparator of raw tensors. Its loss is in points, from 0 to 100, and is that of the worst output.

Real numbers lose their squared error as a share of their variance, and integers the share of them that differ.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample, Tensors
from edgekit.compare.comparator import NOT_FINITE, Comparator, Observation
from edgekit.compare.comparison import Budget, Check, Comparison, LossEstimate, Tolerance
from edgekit.errors import VerificationError

_MAX_VALUES = 500_000  # kept of one output on one sample

ArrayPairs = Sequence[tuple[NDArray[Any], NDArray[Any]]]
"""One output's digest in the reference and in the candidate, for each sample."""


class Deviation(NamedTuple):
    """How far one output is from the reference's, over all samples."""

    measure: str
    share: float  # what is lost by that measure, from 0 to 1
    summary: str  # the agreement in its usual metric
    seen: int
    checks: Sequence[Check] = ()  # further ones, which do not depend on the budget

    @property
    def points(self) -> float:
        """The loss from 0 to 100. NaN loses everything."""
        return float(np.fmin(100 * self.share, 100))


class TensorComparator(Comparator[None, Tensors]):
    """Compares outputs that edgekit does not interpret."""

    def observe(self, outputs: Tensors, sample: Sample) -> Observation[None]:
        """Keep the outputs as they are."""
        if not all(np.isfinite(tensor).all() for tensor in outputs.values()):
            raise VerificationError(NOT_FINITE)
        return Observation(outputs, None)

    def compare_results(
        self, reference: Sequence[Observation[None]], candidate: Sequence[Observation[None]], tolerance: Tolerance
    ) -> Comparison:
        """Hold the loss to the tolerance's budget, if it has one."""
        if (budget := tolerance.budget) is None:
            return Comparison([], 0.0, 0)
        ours, theirs = ([self.digest(one.outputs, budget) for one in side] for side in (reference, candidate))
        return self.estimate_loss(ours, theirs, budget)

    def digest(self, outputs: Tensors, budget: Budget) -> Tensors:
        """Keep every nth value of a large output. The step is odd, so that it does not keep to a few columns."""
        return {name: self._thinned(name, tensor, tensor.size // _MAX_VALUES | 1) for name, tensor in outputs.items()}

    def count_objects(self, digest: Tensors, budget: Budget) -> int:
        """Count each sample as one."""
        return 1

    def estimate_loss(
        self, reference: Sequence[Tensors], candidate: Sequence[Tensors], budget: Budget, measured: Sequence[float] = ()
    ) -> LossEstimate:
        """Hold each output's loss to the budget."""
        checks, metrics, loss = [], [], 0.0
        for name in reference[0] if reference else ():
            pairs = [(ours[name], theirs[name]) for ours, theirs in zip(reference, candidate, strict=True)]
            one = self._deviation(name, pairs)
            passed, text = one.points <= budget.max_drop, f"{one.points:.2f} points"
            checks += [Check(f"{name}: {one.measure}", passed, text, f"{budget.max_drop:g}", one.seen), *one.checks]
            metrics.append((f"{name}: against float", one.summary))
            loss = max(loss, one.points)
        return LossEstimate(checks, loss, sum(self.count_objects(one, budget) for one in reference), metrics=metrics)

    def _thinned(self, name: str, tensor: NDArray[Any], step: int) -> NDArray[Any]:
        return np.array(tensor.ravel()[::step] if step > 1 else tensor)

    def _deviation(self, name: str, pairs: ArrayPairs) -> Deviation:
        return _real_deviation(pairs) if pairs[0][0].dtype.kind == "f" else integer_deviation(pairs)


def integer_deviation(pairs: ArrayPairs) -> Deviation:
    """Measure the share of values that differ."""
    count = sum(ours.size for ours, _ in pairs)
    same = sum(int((ours == theirs).sum()) for ours, theirs in pairs) / count
    return Deviation("values that differ", 1 - same, f"{same:.2%} the same", count)


def _real_deviation(pairs: ArrayPairs) -> Deviation:
    rows: list[tuple[Any, ...]] = []
    for pair in pairs:
        ours, theirs = (one.ravel().astype(np.float64) for one in pair)
        lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
        cosine = float(ours @ theirs / lengths if lengths else (ours == theirs).all())
        rows.append((np.square(ours - theirs).sum(), ours.sum(), ours @ ours, ours.size, cosine))
    error, total, squares, count, cosines = np.sum(rows, axis=0)
    summary = f"cosine similarity {cosines / len(pairs):.5f}"
    if pairs[0][0].ndim == 1 and pairs[0][0].size > 1:
        same_top = sum(ours.argmax() == theirs.argmax() for ours, theirs in pairs)
        summary += f", the same largest element in {same_top} of {len(pairs)}"
    # An output that hardly varies is measured against its magnitude.
    variance = max(squares - total**2 / count, 1e-3 * squares, 1e-30)
    return Deviation("error, of its variance", error / variance, summary, int(count))
