"""The door to the compiler, which is imported only when there is something to convert."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekit.bundle import Bundle, Precision, TaskName
from edgekit.errors import needing_extras
from edgekit.progress import Progress, silent

if TYPE_CHECKING:
    from edgekit.tasks.detection.postprocess import DecodeFunction

log = logging.getLogger("edgekit")

StrPath = str | os.PathLike[str]


def convert(
    model: StrPath,
    output: StrPath,
    precision: Precision = "fp16",
    calib: StrPath | None = None,
    frame: tuple[int, int] | str | None = None,
    *,
    task: TaskName = "detect",
    outputs: Mapping[str, str] | str | None = None,
    thermal: tuple[float, float] | str | None = None,
    batch: int = 1,
    classes: Sequence[str | int] | str | None = None,
    max_drop: float = 0.5,
    conf: float = 0.25,
    coco: StrPath | None = None,
    images: StrPath | None = None,
    worst_frames: int = 0,
    keep_frames: int = 0,
    plugins: Sequence[StrPath] = (),
    build: bool = True,
    dla: int | None = None,
    color: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    fit: str | None = None,
    names: Sequence[str] | StrPath | None = None,
    size: tuple[int, int] | int | str | None = None,
    recipe: StrPath | None = None,
    decode: "DecodeFunction | None" = None,
    progress: Progress = silent,
) -> Bundle:
    """Make a verified bundle of an ONNX file or of `hf://owner/name`, with an engine where TensorRT is present.

    The options are those of `edgekit convert`; `frame` and `size` are (width, height) or "WxH". What the command would
    print is in the bundle's `manifest.report`, and what needs attention is also logged to the "edgekit" logger.
    """
    from edgekit.arguments import parse_size
    from edgekit.media.cameras import refuse_camera

    for path in (model, output):
        refuse_camera(path, "Name a file.")
    with needing_extras():
        from edgekit.compiler.options import ConvertOptions, parse_outputs, parse_scaling
        from edgekit.compiler.pipeline import convert as compile_model
        from edgekit.compiler.preprocessing import Overrides

        settings = ConvertOptions(
            precision=precision,
            calib=calib,
            frame=parse_size("frame", frame),
            task=task,
            outputs=parse_outputs(outputs),
            thermal=parse_scaling(thermal),
            batch=batch,
            classes=classes,
            max_drop=max_drop,
            conf=conf,
            coco=coco,
            images=images,
            worst_frames=worst_frames,
            keep_frames=keep_frames,
            plugins=[plugins] if isinstance(plugins, str | os.PathLike) else plugins,
            build=build,
            dla=dla,
            overrides=Overrides(color, mean, std, fit, names, parse_size("size", size, square=True), recipe, decode),
        )
        converted = compile_model(model, output, settings, progress)
    report = converted.bundle.manifest.report
    for note in (*report["notes"], *report["blockers"]):
        log.warning("%s", note)
    for line in converted.engine_lines:
        log.info("%s", line)
    return converted.bundle


def export(module: Any, example: Any, path: StrPath | None = None, **options: Any) -> Path:
    """Write a `torch.nn.Module` as ONNX, checked on inputs that were not traced. See `edgekit.layers.export`."""
    from edgekit.media.cameras import refuse_camera

    refuse_camera(path, "Name a file.")
    with needing_extras():
        from edgekit.layers.export import export as export_module

        return export_module(module, example, path, **options)
