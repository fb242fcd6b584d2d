"""What the compiler's stages hand to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx

from edgekit.backends.executor import Sample, Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import ModelSpec
from edgekit.compiler.memory import open_session, reclaim
from edgekit.compiler.weights import weight_bytes
from edgekit.runtime.preprocess import feed_of
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.postprocess import DecodeFunction, postprocess
from edgekit.tasks.task import CallOptions

Samples = Sequence[Sample]
"""Calibration or test data. It may be read lazily, so a stage iterates over it and keeps none of it."""


@dataclass(frozen=True)
class Network:
    """A graph that ends at its raw head outputs, with what it means. A stage never changes one; it makes another."""

    model: onnx.ModelProto = field(repr=False)
    spec: ModelSpec
    decode: DecodeFunction | None = None  # the user's own, where a detector's spec has no head

    @cached_property
    def session(self) -> Session:
        return open_session(self.model.SerializeToString())

    def unload(self) -> None:
        """Free the session, which holds the weights once more and every activation. The next run loads it again."""
        if vars(self).pop("session", None):
            reclaim(weight_bytes(self.model))

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """As the graph declares them, with -1 for a free axis."""
        optional = {tensor.name for tensor in self.model.graph.initializer}
        return {
            value.name: tuple(size.dim_value or -1 for size in value.type.tensor_type.shape.dim)
            for value in self.model.graph.input
            if value.name not in optional
        }

    @property
    def fixed_batch(self) -> int | None:
        """None if the batch axis is free."""
        batch = next((shape[0] for shape in self.input_shapes.values() if shape), -1)
        return batch if batch > 0 else None

    def run(self, images: Sample) -> Tensors:
        """One sample's raw outputs, without a batch axis."""
        batch = self.session.fixed_batch or 1
        feed = {name: tensor.repeat(batch, axis=0) for name, tensor in feed_of(images, self.spec.inputs).items()}
        # Copied, because an output keeps all of its session's working memory alive.
        return {name: tensor[0].copy() for name, tensor in self.session.run(feed).items()}

    def detect(self, images: Sample, options: CallOptions) -> Detections:
        height, width = images[0].shape[:2]
        return postprocess(self.run(images), self.spec, options, (width, height), self.decode)


@dataclass(frozen=True)
class Analysis:
    network: Network
    notes: tuple[str, ...]  # for the user: what was assumed or left out
    _at_size: Callable[[tuple[int, int]], Network] = field(repr=False)

    def resized(self, width: int, height: int) -> "Analysis":
        """A resizable source at another input size, with all that was settled kept."""
        return replace(self, network=self._at_size((width, height)))
