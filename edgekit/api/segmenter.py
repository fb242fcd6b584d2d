"""The classes for models whose outputs are as dense as their input."""

from typing import Any, overload

from edgekit.runtime.runner import FrameRunner, ModelSource, Pending
from edgekit.tasks.dense.maps import Maps
from edgekit.tasks.dense.resizing import resize_maps
from edgekit.tasks.task import CallOptions


class Segmenter(FrameRunner):
    """Runs a bundle made with `--task segment`: class maps, soft masks and other dense outputs."""

    _task = "segment"

    def __init__(self, model: ModelSource, device: str = "auto", *, build: bool = True) -> None:
        super().__init__(model, device, CallOptions(), build)

    @overload
    def __call__(self, frame: list[Any] | tuple[Any, ...], color: str = ..., *, tile: Any = ...) -> list[Maps]: ...

    @overload
    def __call__(self, frame: Any, color: str = ..., *, tile: Any = ...) -> Maps: ...

    def __call__(self, frame: Any, color: str = "bgr", *, tile: Any = None) -> Maps | list[Maps]:
        """The maps of one frame, or of each of a list. With `tile`, they are blended from overlapping tiles."""
        if tile is None or tile is False:
            return self.submit(frame, color).result()
        if isinstance(frame, list | tuple):
            return [self._tiled(one, color, tile) for one in frame]
        return self._tiled(frame, color, tile)

    def submit(self, frame: Any, color: str = "bgr") -> Pending[Any]:
        """Start what a call does, and return at once."""
        model = self._usable_model()
        spec = model.spec
        return self._submit(model, frame, color, self._options, lambda arrays: Maps(spec.maps, arrays, spec.names))

    def _tiled(self, frame: Any, color: str, tile: Any) -> Maps:
        model = self._usable_model()
        sample, regions = model.tiles(frame, color, tile)
        regions = regions[1:] or regions  # the whole frame, shrunk, would blur what the tiles show
        runs = model.loaded.pipeline.run_regions(sample, regions, CallOptions(raw=True))
        return Maps(model.spec.maps, resize_maps(model.spec, runs, regions), model.spec.names)


class Enhancer(FrameRunner):
    """Runs a bundle made with `--task enhance`. Its result is a BGR or grey frame, on a GPU a CuPy array."""

    _task = "enhance"

    def __init__(self, model: ModelSource, device: str = "auto", *, build: bool = True) -> None:
        super().__init__(model, device, CallOptions(), build)

    def __call__(self, frame: Any, color: str = "bgr") -> Any:
        """The enhanced frame, or a list of them for a list."""
        return self.submit(frame, color).result()

    def submit(self, frame: Any, color: str = "bgr") -> Pending[Any]:
        """Start what a call does, and return at once."""
        return self._submit(self._usable_model(), frame, color, self._options, lambda arrays: arrays[0])
