"""TRANSITIONAL: `Results` moves to compiler/network.py, and the rest goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from edgekit.backends.executor import Tensors
from edgekit.bundle import ModelSpec
from edgekit.compare.comparator import Observation
from edgekit.compare.comparison import EXACT, Comparison, Tolerance
from edgekit.compiler.network import Network, Samples
from edgekit.progress import Progress, silent, tracked
from edgekit.tasks.detection.matching import match_detections
from edgekit.tasks.registry import task_for


@dataclass(frozen=True)
class Results:
    """What a network gives on some samples."""

    network: Network
    observations: Sequence[Observation[Any]]

    @classmethod
    def of(cls, network: Network, samples: Samples, progress: Progress = silent, stage: str = "") -> "Results":
        """Run a network on each sample, and then unload it. Raises VerificationError if it gives NaN."""
        comparator = task_for(network.spec, network.decode).comparator
        observations = [comparator.observe(network.run(one), one) for one in tracked(samples, stage, progress)]
        network.unload()
        return cls(network, observations)

    @property
    def outputs(self) -> list[Tensors]:
        """Each sample's raw outputs."""
        return [one.outputs for one in self.observations]

    def compare(self, candidate: "Results", tolerance: Tolerance = EXACT) -> Comparison:
        """Compare another network's results on the same samples with these."""
        comparator = task_for(self.network.spec, self.network.decode).comparator
        return comparator.compare(self.observations, candidate.observations, tolerance)


def check_same(reference: Results, candidate: Results) -> None:
    reference.compare(candidate).require()


def check_same_outputs(spec: ModelSpec, reference: Sequence[Tensors], candidate: Sequence[Tensors]) -> None:
    task_for(spec).comparator.compare_outputs(reference, candidate).require()


def check_same_detections(reference: Sequence[Any], candidate: Sequence[Any]) -> None:
    match_detections(reference, candidate, EXACT).require()
