"""`Analyser`: all that the compiler does differently for a task before it has a `Network`."""

from collections.abc import Callable
from dataclasses import dataclass

from edgekit.compiler.calibration import Calibration, load_calibration
from edgekit.compiler.importer import ImportRules, SourceModel
from edgekit.compiler.network import Analysis, Samples
from edgekit.compiler.options import ConvertOptions, StrPath
from edgekit.errors import InputError, option
from edgekit.progress import Progress

BOX_OPTIONS = ("frame", "classes", "coco", "conf", "worst_frames", "decode")
IMAGE_OPTIONS = ("color", "mean", "std", "fit", "names", "recipe", "thermal")


def load_frames(source: SourceModel, path: StrPath, options: ConvertOptions, progress: Progress) -> Calibration:
    """Read the calibration frames for a model's image inputs."""
    return load_calibration(path, [image.name for image in source.inputs], progress, options.scaling)


@dataclass(frozen=True)
class Analyser:
    """How a task's models are read, given samples and analysed, in that order."""

    analyse: Callable[[SourceModel, Samples, ConvertOptions, Progress], Analysis]
    rules: ImportRules
    unused_options: tuple[str, ...]  # those of `ConvertOptions` that mean nothing for the task
    int8_on_dla: bool = False
    load_samples: Callable[[SourceModel, StrPath, ConvertOptions, Progress], Calibration] = load_frames
    calibration_data: str = "frames like those that the camera will see. Pass {calib} a folder or a video"

    def refuse_unused(self, options: ConvertOptions) -> None:
        """Raise InputError if the user gave options that mean nothing for the task."""
        given = [option(name) for name in options.given if name in self.unused_options]
        if options.dla is not None and options.precision == "int8" and not self.int8_on_dla:
            given.append(f"{option('dla')} in INT8")
        if given:
            task = option("task", options.task)
            raise InputError(f"{task} has no use for {', '.join(given)}. Leave that out, or change the task.")
