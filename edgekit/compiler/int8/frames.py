"""Sharing the frames out between fitting and judging, and what the float model finds in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.backends.executor import Tensors
from edgekit.backends.onnx_runtime import Session
from edgekit.compiler.int8.judges import judge_of
from edgekit.compiler.int8.topology import Arrays, Topology, run_detached
from edgekit.compiler.network import Samples
from edgekit.errors import InputError
from edgekit.progress import Progress, tracked
from edgekit.runtime.preprocess import feed_of

MIN_FRAMES = 8
_MIN_FRAMES_WITH_OBJECTS = 4
_HELD_OUT_EVERY = 3

View = Any
"""What a judge makes of one sample's outputs."""


@dataclass(frozen=True)
class Frames:
    """Runs graphs on some of the samples, given by their positions."""

    topology: Topology
    samples: Samples
    conf: float
    progress: Progress

    @property
    def judge(self) -> Any:
        return judge_of(self.topology.network, self.conf)

    def feeds(self, indices: Sequence[int], stage: str) -> Iterator[Arrays]:
        """Each run's inputs. The last run of a fixed batch is filled up with repeats."""
        batch, recipes = self.topology.batch, self.topology.network.spec.inputs
        for start in tracked(range(0, len(indices), batch), stage, self.progress):
            some = [feed_of(self.samples[index], recipes) for index in indices[start : start + batch]]
            yield {name: np.concatenate([some[row % len(some)][name] for row in range(batch)]) for name in some[0]}

    def views_of(self, outputs: Tensors) -> list[View]:
        """One for each image of a run."""
        rows = ({name: outputs[name][row] for name in self.topology.outputs} for row in range(self.topology.batch))
        return [self.judge.view(row) for row in rows]

    def views(self, session: Session, indices: Sequence[int], stage: str) -> list[View]:
        views = [one for feed in self.feeds(indices, stage) for one in self.views_of(run_detached(session, feed))]
        return views[: len(indices)]


@dataclass(frozen=True)
class Split:
    fitting: list[int]  # those with the most objects first
    held_out: list[int]
    reference: list[View]  # the float model's, by position in the samples
    objects: list[int]


def split(frames: Frames) -> Split:
    """Every third frame is held out, in the order of their numbers of objects, so that both parts have their share."""
    count = len(frames.samples)
    if count < MIN_FRAMES:
        raise InputError(
            f"There are too few calibration frames for INT8: {count} distinct, usable ones, and the least is"
            f" {MIN_FRAMES}. Pass --calib 100 or more varied frames from your camera, or use --precision fp16."
        )
    topology = frames.topology
    reference = frames.views(
        topology.session(topology.nodes, topology.outputs), range(count), "Running the float model"
    )
    objects = [frames.judge.objects(one) for one in reference]
    if (useful := sum(map(bool, objects))) < _MIN_FRAMES_WITH_OBJECTS:
        raise InputError(
            f"The model finds nothing above confidence {frames.conf:g} in {count - useful} of the {count} calibration"
            " frames, which leaves too few to calibrate or to check INT8. Use frames that show its objects; if these"
            " do, check --conf and the recipe (--color, --mean, --std)."
        )
    ranked = sorted(range(count), key=lambda index: -objects[index])
    held_out = ranked[1::_HELD_OUT_EVERY]
    return Split([index for index in ranked if index not in held_out], held_out, reference, objects)
