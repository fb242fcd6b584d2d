"""What the Detector and its kin need from the CPU path and from the CUDA path."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample, Signature
from edgekit.bundle import ModelSpec, TaskName
from edgekit.bundle.spec import RUNNERS
from edgekit.errors import BundleError, EdgekitError
from edgekit.runtime.frames import TENSOR, Frame, describe
from edgekit.tasks.task import CallOptions

Item = TypeVar("Item")

FrameSet = Sequence[Frame]
"""A frame for each of the network's inputs."""

Region = tuple[int, int, int, int]
"""Left, top, width and height."""

Waiter = Callable[[], list[Any]]

CLOSE_SECONDS = 2.0
"""The longest that `close` waits for other threads, which may themselves be waiting for its caller."""


class Pipeline(Protocol):
    """Safe to call from many threads. A batch holds from one sample to the spec's batch size.

    A sample's result is its Detections, or a list of its maps, or with `options.raw` the network's outputs.
    """

    failure: EdgekitError | None  # set once nothing can run any more

    def adopt(self, frame: Any) -> Any:
        """An array that this pipeline can read, for a frame that is not a NumPy array."""

    def run(self, batch: Sequence[FrameSet], options: CallOptions) -> list[Any]: ...

    def submit(self, batch: Sequence[FrameSet], options: CallOptions) -> Waiter:
        """Start the work. The result waits for it, and can be called more than once."""

    def run_regions(self, sample: FrameSet, regions: Sequence[Region], options: CallOptions) -> list[Any]:
        """Each region's result, in its own pixels. The frame is converted or uploaded once."""

    def stage_times(self, sample: FrameSet, options: CallOptions, runs: int) -> dict[str, list[float]]: ...

    def input_buffer(self, shape: tuple[int, ...]) -> NDArray[np.uint8]: ...

    def close(self) -> None:
        """Refuse new work, and free the memory once the work under way ends. A signal handler may call it."""


def batches(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def stored_sample(spec: ModelSpec, images: Sample) -> FrameSet:
    """From a self-test's arrays."""
    return [Frame(image, TENSOR, 0, 0) if spec.tensors else describe(image) for image in images]


def closed(task: TaskName) -> EdgekitError:
    return EdgekitError(f"This {RUNNERS[task]} is closed. Make a new one.")


def check_fits(spec: ModelSpec, network: Signature) -> None:
    """Sizes come from the network: a manifest that disagrees with it is refused."""
    try:
        if network.fixed_batch not in (None, spec.batch):
            raise ValueError(f"the manifest's batch is {spec.batch}, but the network's is {network.fixed_batch}")
        spec.check_fits(
            {name: tensor.shape for name, tensor in network.inputs.items()},
            {name: tensor.shape for name, tensor in network.outputs.items()},
        )
    except ValueError as error:
        raise BundleError(f"The bundle contradicts itself: {error}. Convert the model again.") from None
