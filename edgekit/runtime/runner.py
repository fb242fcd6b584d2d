"""What the Detector and its kin share: opening a bundle, noticing a fork, reloading and closing."""

import logging
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgekit.bundle import Bundle, ModelSpec, Precision, TaskName, with_one_version
from edgekit.bundle.spec import RUNNERS
from edgekit.errors import EdgekitError, InputError
from edgekit.media.cameras import refuse_camera
from edgekit.runtime.inference import FrameSet, Region, batches, closed
from edgekit.runtime.inputs import sample_of
from edgekit.runtime.loading import Loaded, load, open_bundle, self_test
from edgekit.tasks.detection.postprocess import DecodeFunction
from edgekit.tasks.task import CallOptions

log = logging.getLogger("edgekit")

Result = TypeVar("Result")
SomeRunner = TypeVar("SomeRunner", bound="Runner")
ModelSource = str | os.PathLike[str] | Bundle


class Pending(Generic[Result]):
    """Work that has been started."""

    def __init__(self, wait: Callable[[], Result]) -> None:
        self._wait = wait

    def result(self) -> Result:
        return self._wait()


@dataclass(slots=True)
class Model:
    """All that `reload` swaps. A call takes it once, so it never mixes two models."""

    bundle: Bundle
    spec: ModelSpec
    loaded: Loaded
    fitted_frame: tuple[int, int] | None  # None once another shape has been logged

    def sample(self, frame: Any, color: str) -> FrameSet:
        sample = sample_of(frame, color, self.spec.recipes, self.loaded.pipeline, self.spec.scaling)
        size, fitted = (sample[0].width, sample[0].height), self.fitted_frame
        if fitted and abs(size[0] * fitted[1] / (size[1] * fitted[0]) - 1) > 0.05:
            self.fitted_frame = None
            log.warning(
                "This bundle is fitted to %dx%d frames. A %dx%d frame works, but small objects are found less well."
                " Convert again with another --frame, or with none.",
                *(*fitted, *size),
            )
        return sample

    def tiles(self, frame: Any, color: str, tile: Any) -> tuple[FrameSet, list[Region]]:
        from edgekit.runtime import tiling

        sample = self.sample(frame, color)
        if len({(one.width, one.height) for one in sample}) > 1:
            raise InputError("Frames of different sizes cannot be tiled together. Resize them to one size.")
        return sample, tiling.regions(sample[0].width, sample[0].height, tile, self.spec.recipes[0])


class Runner:
    """Runs a bundle: on the GPU through TensorRT or, where there is no NVIDIA GPU, on the CPU."""

    _task: ClassVar[TaskName]
    _closed = False

    def __init__(
        self, model: ModelSource, device: str, options: CallOptions, build: bool, decode: DecodeFunction | None = None
    ) -> None:
        self._options, self._build, self._decode = options, build, decode
        self._process = os.getpid()
        self._model = self._with_bundle(model, lambda bundle: self._new_model(bundle, device))

    @property
    def bundle(self) -> Bundle:
        return self._model.bundle

    @property
    def names(self) -> tuple[str, ...]:
        """The class names, by class id."""
        return self._model.spec.names

    @property
    def device(self) -> str:
        """One of "cpu", "cuda" and "dla:N"."""
        return self._model.loaded.device

    @property
    def precision(self) -> Precision:
        """That of the graph that runs, which may be one of the bundle's fallbacks."""
        return self._model.loaded.graph.precision

    @property
    def failure(self) -> EdgekitError | None:
        """The fatal error that every call now raises, if there was one."""
        return self._model.loaded.pipeline.failure

    def reload(self, model: ModelSource) -> None:
        """Load and self-test another model while calls go on, then switch to it. On failure the old one stays."""
        if failure := self._usable_model().loaded.pipeline.failure:
            raise failure
        # The old one is freed when the last call that holds it ends.
        self._model = self._with_bundle(model, self._tested_model)
        if self._closed:  # meanwhile, by another thread or a signal handler
            self.close()

    def close(self) -> None:
        """Finish the work under way and free the memory. It returns, from any thread and from a signal handler."""
        self._closed = True
        if os.getpid() == self._process:
            self._model.loaded.pipeline.close()

    def __enter__(self: SomeRunner) -> SomeRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, model: str | os.PathLike[str]) -> Bundle:
        return open_bundle(model)

    def _load(self, bundle: Bundle, device: str) -> Loaded:
        return load(bundle, device, self._options, self._build, self._decode)

    def _with_bundle(self, source: ModelSource, make: Callable[[Bundle], Model]) -> Model:
        refuse_camera(source, "Name the model first.")
        return with_one_version(source, make, self._open)

    def _tested_model(self, bundle: Bundle) -> Model:
        model = self._new_model(bundle, self.device)
        try:
            self_test(bundle, model.loaded)
        except BaseException:
            model.loaded.pipeline.close()  # the traceback would keep its memory
            raise
        return model

    def _new_model(self, bundle: Bundle, device: str) -> Model:
        spec = bundle.manifest.spec
        if spec.task != self._task:
            raise InputError(
                f"{bundle.path} was converted with --task {spec.task}, and this needs --task {self._task}."
                f" Run that bundle with edgekit.{RUNNERS[spec.task]}."
            )
        if spec.task == "detect" and not (spec.head or self._decode):
            raise InputError(f"{bundle.path} was converted with a decode function. Pass the same as decode=.")
        return Model(bundle, spec, self._load(bundle, device), spec.frame)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            name = RUNNERS[self._task]
            raise EdgekitError(
                f"This {name} was made before a fork, and neither CUDA nor its threads survive one."
                f" Use multiprocessing's spawn method, or make the {name} in the child."
            )

    def _usable_model(self) -> Model:
        self._check_process()
        if self._closed:
            raise closed(self._task)
        return self._model


class FrameRunner(Runner):
    """One whose inputs are frames."""

    def input_buffer(self, shape: Sequence[int]) -> NDArray[np.uint8]:
        """Memory to decode frames into, which a GPU reads with no copy. Leave it alone until its result is back."""
        if not all(isinstance(size, numbers.Integral) and size > 0 for size in shape):
            raise InputError(f"The shape {shape} is not a frame's. Pass (height, width, channels).")
        return self._usable_model().loaded.pipeline.input_buffer(tuple(shape))

    def stage_times(self, frame: Any, color: str = "bgr", runs: int = 100) -> dict[str, list[float]]:
        """The seconds that each stage takes on this frame, run by run."""
        model = self._usable_model()
        return model.loaded.pipeline.stage_times(model.sample(frame, color), self._options, runs)

    def _submit(
        self, model: Model, frame: Any, color: str, options: CallOptions, wrap: Callable[[Any], Any] | None = None
    ) -> Pending[Any]:
        many = isinstance(frame, list | tuple)
        waiters = [
            model.loaded.pipeline.submit([model.sample(one, color) for one in batch], options)
            for batch in batches(frame if many else [frame], model.spec.batch)
        ]

        def wait() -> Any:
            self._check_process()
            results = [wrap(result) if wrap else result for waiter in waiters for result in waiter()]
            return results if many else results[0]

        return Pending(wait)
