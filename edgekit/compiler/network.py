"""What the compiler's stages hand to each other: a `Network`, its `Results`, and the `Analysis` of a source."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from edgekit import graphs
from edgekit.backends.executor import Sample, Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import ModelInput, ModelSpec
from edgekit.compare.comparator import Observation
from edgekit.compare.comparison import EXACT, Comparison, Tolerance
from edgekit.compiler.memory import open_session, reclaim
from edgekit.progress import Progress, silent, tracked
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions, DecodeFunction, Task

Samples = Sequence[Sample]
"""Calibration or test data. It may be read lazily, so a stage iterates over it and keeps none of it."""


@dataclass(frozen=True)
class Network:
    """A graph with the spec that says what its tensors mean. A stage never changes one; it makes another."""

    model: ir.Model = field(repr=False)
    spec: ModelSpec
    decode: DecodeFunction | None = None  # the user's own, where a detector's spec has no head
    optimize: bool = True  # False: ONNX Runtime runs it node by node, as it is written

    @cached_property
    def task(self) -> Task[Any]:
        """The task that postprocesses and compares this network's outputs."""
        return task_for(self.spec, self.decode)

    @cached_property
    def session(self) -> Session:
        """The graph, loaded in ONNX Runtime."""
        return open_session(self.model, optimize=self.optimize)

    def unload(self) -> None:
        """Free the session, which holds the weights once more and every activation. The next run loads it again."""
        if vars(self).pop("session", None):
            reclaim(graphs.weight_bytes(self.model))

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each input's shape as the graph declares it, with -1 for a free axis."""
        inputs = graphs.model_inputs(self.model)
        return {str(value.name): tuple(size or -1 for size in graphs.sizes(value) or ()) for value in inputs}

    @property
    def fixed_batch(self) -> int | None:
        """The size of the batch axis, or None if it is free."""
        batch = next((shape[0] for shape in self.input_shapes.values() if shape), -1)
        return batch if batch > 0 else None

    def extract(self, outputs: Iterable[ir.Value | str], inputs: Iterable[ir.Value | str] | None = None) -> "Network":
        """Return the part that computes `outputs` from `inputs`, by default the network's own."""
        return replace(self, model=graphs.extract(self.model, outputs, inputs))

    def feed(self, samples: Samples) -> Tensors:
        """Preprocess samples into one batch. A graph with a fixed batch gets exactly that many, repeated if need be."""
        feeds = [feed_of(sample, self.spec.inputs) for sample in samples]
        rows = range(self.fixed_batch or len(feeds))
        return {name: np.concatenate([feeds[row % len(feeds)][name] for row in rows]) for name in feeds[0]}

    def run_feed(self, feed: Tensors) -> Tensors:
        """Run one batch. The outputs are copies, since ONNX Runtime's own keep all of a session's memory alive."""
        return {name: tensor.copy() for name, tensor in self.session.run(feed).items()}

    def run(self, sample: Sample) -> Tensors:
        """Return one sample's raw outputs, without a batch axis."""
        return {name: tensor[0] for name, tensor in self.run_feed(self.feed([sample])).items()}

    def detect(self, sample: Sample, options: CallOptions) -> Detections:
        """Return a detector's detections, in the pixels of the sample's first frame."""
        height, width = sample[self.spec.inputs.index(self.spec.recipes[0])].shape[:2]
        found: Detections = self.task.postprocess(self.run(sample), options, (width, height))
        return found


@dataclass(frozen=True)
class Results:
    """What a network gives on some samples."""

    network: Network
    observations: Sequence[Observation[Any]]

    @classmethod
    def of(cls, network: Network, samples: Samples, progress: Progress = silent, stage: str = "") -> "Results":
        """Run a network on each sample, and then unload it. Raises VerificationError if it gives NaN."""
        comparator = network.task.comparator
        observations = [comparator.observe(network.run(one), one) for one in tracked(samples, stage, progress)]
        network.unload()
        return cls(network, observations)

    @property
    def outputs(self) -> list[Tensors]:
        """Each sample's raw outputs."""
        return [one.outputs for one in self.observations]

    def compare(self, candidate: "Results", tolerance: Tolerance = EXACT) -> Comparison:
        """Compare another network's results on the same samples with these."""
        return self.network.task.comparator.compare(self.observations, candidate.observations, tolerance)


@dataclass(frozen=True)
class Analysis:
    """The network that an analyser found in a source model."""

    network: Network
    notes: tuple[str, ...]  # for the user: what was assumed or left out
    # Analyses a resizable source at another width and height. Only a task that takes the option `frame` needs it.
    at_size: Callable[[tuple[int, int]], Network] | None = field(default=None, repr=False)
    source_inputs: tuple[ModelInput, ...] | None = None  # what the uncut file takes, if the network's spec does not say
