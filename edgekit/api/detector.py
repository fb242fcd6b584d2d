"""The public Detector, which also takes a source model and converts it once."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from edgekit.arguments import Classes, reusable
from edgekit.bundle import Bundle
from edgekit.runtime import detector

if TYPE_CHECKING:
    from edgekit.runtime.tiling import Tile
    from edgekit.video.events import Health
    from edgekit.video.sources import Sources
    from edgekit.video.watching import Feeds, Watch


class Detector(detector.Detector):
    """Runs a bundle or an ONNX file: on the GPU through TensorRT or, where there is no NVIDIA GPU, on the CPU."""

    _watched: Sequence["Feeds"] = ()
    _watches_ended = False

    def watch(
        self,
        sources: "Sources",
        conf: float | None = None,
        classes: Classes = None,
        *,
        tile: "Tile | None" = None,
        timeout: float = 5.0,
        decoder: str = "auto",
    ) -> "Watch":
        """An event for each frame of these cameras and video files, and for each outage.

        `sources` is one, a list, or a dict by name. A camera that is silent for `timeout` seconds has an outage.
        """
        from edgekit.video.watching import Feeds

        feeds = Feeds(self, sources, decoder, timeout)
        running = [earlier for earlier in self._watched if not earlier.stopped]
        watch = feeds.start(self, running, conf=conf, classes=reusable(classes), tile=tile)
        self._watched = [*running, feeds]
        if self._watches_ended:  # meanwhile, by another thread or a signal handler
            feeds.stop()
        return watch

    def health(self) -> "Health":
        """The state of the detector and of each watched source. Any thread may ask."""
        from edgekit.video.watching import health

        return health(self, self._watched)

    def close(self) -> None:
        """Stop watching, finish the work under way and free the memory."""
        self._watches_ended = True
        for feeds in self._watched:  # first, so that they end quietly and not with the closed error
            feeds.stop()
        super().close()

    def _open(self, model: str | os.PathLike[str]) -> Bundle:
        if Path(model).suffix == ".edgekit" or os.path.isdir(model):  # noqa: PTH112 (Path's can raise)
            return super()._open(model)
        from edgekit.api.model_cache import cached_bundle

        return cached_bundle(model)
