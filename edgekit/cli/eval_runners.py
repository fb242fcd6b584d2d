"""The runners that `edgekit eval` scores. On a CPU they run an FP16 bundle's FP16 graph, and say so."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgekit.api import detector, segmenter
from edgekit.bundle import Bundle, Precision
from edgekit.cli import console
from edgekit.errors import needing_extras
from edgekit.runtime.cpu_pipeline import CpuPipeline
from edgekit.runtime.loading import Loaded
from edgekit.runtime.runner import Runner

_GAP = 3  # characters between a table's columns


@dataclass(frozen=True)
class Ran:
    """What a score comes from."""

    graph: str  # a file in the bundle
    precision: Precision
    device: str
    simulated: bool  # the arithmetic is FP32, and each result is rounded to this precision

    def __str__(self) -> str:
        return f"{self.graph}, {'simulated ' * self.simulated}{self.precision.upper()} on {self.device}"


def print_scores(columns: Sequence[str], rows: Sequence[Sequence[object]], runs: Sequence[Ran], title: str) -> None:
    """Each row starts with its model and ends with what ran. In a narrow terminal, what ran follows the table."""
    wide: list[list[object]] = [[*columns, "Ran"], *([*row, ran] for row, ran in zip(rows, runs, strict=True))]
    width = sum(max(len(str(cell)) for cell in column) for column in zip(*wide, strict=True)) + _GAP * len(columns)
    if not console.stdout.is_terminal or width <= console.stdout.width:
        console.print_table([*columns, "Ran"], wide[1:], title)
        return
    console.print_table(columns, rows, title)
    for row, ran in zip(rows, runs, strict=True):
        console.say(f"{row[0]} ran {ran}.")


class _Scored(Runner[Any]):
    _converted = False  # from a model file, for which the user chose no precision

    @property
    def ran(self) -> Ran:
        simulated = self.device == "cpu" and self.precision != "fp32"
        return Ran(self._model.loaded.graph.file, self.precision, self.device, simulated)

    def _open(self, model: str | os.PathLike[str]) -> Bundle:
        self._converted = not os.path.isdir(model)  # noqa: PTH112 (Path's can raise)
        return super()._open(model)

    def _load(self, bundle: Bundle, device: str) -> Loaded[Any]:
        loaded = super()._load(bundle, device)
        graph = next((one for one in bundle.manifest.graphs if one.gpu and not one.plugins), loaded.graph)
        if loaded.device != "cpu" or graph.precision != "fp16" or self._converted:
            return loaded
        loaded.pipeline.close()
        with needing_extras():
            import onnx

            from edgekit.compiler.fp16 import with_half_rounding
            from edgekit.compiler.network import Network

        rounded = with_half_rounding(Network(onnx.load_from_string(bundle.read(graph.file)), bundle.manifest.spec))
        return replace(loaded, graph=graph, pipeline=CpuPipeline(rounded.session, rounded.spec))


class ScoredDetector(_Scored, detector.Detector):
    pass


class ScoredSegmenter(_Scored, segmenter.Segmenter):
    pass
