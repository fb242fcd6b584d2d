"""The class that an application calls."""

from typing import Any, overload

from edgekit.arguments import Classes, class_ids, fraction, positive_count, reusable
from edgekit.runtime.runner import FrameRunner, Model, ModelSource, Pending
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.postprocess import DecodeFunction
from edgekit.tasks.task import MAX_CANDIDATES, CallOptions


class Detector(FrameRunner):
    """Runs a detector's bundle."""

    _task = "detect"

    def __init__(
        self,
        model: ModelSource,
        conf: float = 0.25,
        iou: float | None = None,
        max_det: int = 300,
        multi_label: bool = False,
        device: str = "auto",
        *,
        build: bool = True,
        decode: DecodeFunction | None = None,
    ) -> None:
        iou = None if iou is None else fraction("iou", iou)
        options = CallOptions(fraction("conf", conf), iou, positive_count("max_det", max_det), bool(multi_label))
        super().__init__(model, device, options, build, decode)

    @property
    def options(self) -> CallOptions:
        """What a plain call uses, with the head's own settings filled in."""
        return self._options.for_head(self._model.spec.head)

    @overload
    def __call__(
        self,
        frame: list[Any] | tuple[Any, ...],
        color: str = ...,
        conf: float | None = ...,
        classes: Classes = ...,
        *,
        tile: Any = ...,
    ) -> list[Detections]: ...

    @overload
    def __call__(
        self, frame: Any, color: str = ..., conf: float | None = ..., classes: Classes = ..., *, tile: Any = ...
    ) -> Detections: ...

    def __call__(
        self, frame: Any, color: str = "bgr", conf: float | None = None, classes: Classes = None, *, tile: Any = None
    ) -> Detections | list[Detections]:
        """Detect in one frame, or in each of a list. `conf`, `classes` (ids or names) and `tile` last for this call."""
        many = isinstance(frame, list | tuple)
        if tile is not None and tile is not False:
            classes = reusable(classes)
            tiled = [self._tiled(one, color, conf, classes, tile) for one in (frame if many else [frame])]
            return tiled if many else tiled[0]
        if many:
            return self.submit(frame, color, conf, classes).result()
        model, options = self._prepare(conf, classes)
        return model.loaded.pipeline.run([model.sample(frame, color)], options)[0]

    def submit(
        self, frame: Any, color: str = "bgr", conf: float | None = None, classes: Classes = None
    ) -> Pending[Any]:
        """Start what a call does, and return at once. Two batches can be under way; a third waits for the first."""
        model, options = self._prepare(conf, classes)
        return self._submit(model, frame, color, options)

    def candidates(self, frame: Any, color: str = "bgr", conf: float | None = None) -> Detections:
        """The best 4,096 boxes before NMS, for an application that rescores them."""
        model, options = self._prepare(conf)
        options = options._replace(suppress=False, max_det=MAX_CANDIDATES)
        return model.loaded.pipeline.run([model.sample(frame, color)], options)[0]

    def _prepare(self, conf: float | None = None, classes: Classes = None) -> tuple[Model, CallOptions]:
        model, options = self._usable_model(), self._options
        if conf is not None:
            options = options._replace(conf=fraction("conf", conf))
        if classes is not None:
            options = options._replace(classes=class_ids(classes, model.spec.names))
        return model, options

    def _tiled(self, frame: Any, color: str, conf: float | None, classes: Classes, tile: Any) -> Detections:
        from edgekit.runtime import tiling

        model, options = self._prepare(conf, classes)
        sample, regions = model.tiles(frame, color, tile)
        parts = model.loaded.pipeline.run_regions(sample, regions, options)
        shifted = [part.shifted(*region[:2]) for part, region in zip(parts, regions, strict=True)]
        return tiling.merge(shifted, regions, options, tile)
