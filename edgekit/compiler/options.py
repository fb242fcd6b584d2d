"""What the user asks of a conversion."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from edgekit.bundle import Precision, Scaling, TaskName
from edgekit.bundle.spec import MAX_BATCH
from edgekit.compiler.preprocessing import Overrides
from edgekit.errors import InputError
from edgekit.media.cameras import refuse_camera

StrPath = str | os.PathLike[str]

MAX_KEPT_FRAMES = 32

_OF_PIXELS = ("color", "mean", "std", "fit", "names", "recipe")


@dataclass(frozen=True)
class ConvertOptions:
    """The options of `edgekit convert`."""

    precision: str = "fp16"
    calib: StrPath | None = None
    frame: tuple[int, int] | None = None
    batch: int = 1
    classes: Sequence[str | int] | str | None = None
    max_drop: float = 0.5
    conf: float = 0.25
    coco: StrPath | None = None
    images: StrPath | None = None
    worst_frames: int = 0
    keep_frames: int = 0
    plugins: Sequence[StrPath] = ()
    build: bool = True
    dla: int | None = None
    overrides: Overrides = field(default_factory=Overrides)
    task: TaskName = "detect"
    outputs: Mapping[str, str] | None = None  # the kind of each dense output that is kept
    thermal: Scaling | None = None

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise InputError(f"The precision {self.precision!r} is not known. Use fp16, int8 or fp32.")
        refuse_camera(self.calib, "Record some of it, and pass that as --calib.")
        for path in (self.coco, self.images, self.overrides.names, self.overrides.recipe, *self.plugins):
            refuse_camera(path, "Name a file.")
        self._check_task()
        _check_count("--batch", self.batch, 1, MAX_BATCH)
        if self.dla is not None:
            _check_count("--dla", self.dla, 0, 1)
            if self.precision == "fp32":
                raise InputError("A DLA computes in FP16 or INT8. Choose one with --precision, or leave --dla out.")
        _check_count("--keep-frames", self.keep_frames, 0, MAX_KEPT_FRAMES)
        _check_count("--worst-frames", self.worst_frames, 0, MAX_KEPT_FRAMES)
        if not (isinstance(self.max_drop, numbers.Real) and 0 < self.max_drop < math.inf):
            raise InputError(f"--max-drop is {self.max_drop!r}. Pass a positive number of mAP points, such as 0.5.")
        if not (isinstance(self.conf, numbers.Real) and 0 < self.conf < 1):
            raise InputError(f"--conf is {self.conf!r}. Pass a number between 0 and 1.")
        if self.calib is None and (self.keep_frames or self.worst_frames or (self.coco and not self.images)):
            raise InputError("--keep-frames, --worst-frames and --coco use the calibration frames. Pass --calib too.")
        if self.images and not self.coco:
            raise InputError("--images is the folder for --coco's labels. Pass --coco too, or --calib for unlabelled.")
        if self.precision != "int8" and (self.coco or self.worst_frames):
            raise InputError("--coco and --worst-frames judge INT8 accuracy. Pass --precision int8, or leave them out.")

    def _check_task(self) -> None:
        if self.task not in get_args(TaskName):
            raise InputError(f"The task {self.task!r} is not known. Use detect, segment, enhance or tensor.")
        boxes: dict[str, object] = {"--frame": self.frame, "--classes": self.classes, "--coco": self.coco}
        boxes |= {"--conf": self.conf != 0.25, "--worst-frames": self.worst_frames, "decode=": self.overrides.decode}
        boxes["--dla in INT8"] = self.dla is not None and self.precision == "int8"
        maps: dict[str, object] = {"--outputs": self.outputs}
        pixels = {f"--{name}": getattr(self.overrides, name) is not None for name in _OF_PIXELS}
        pixels["--thermal"] = self.thermal is not None
        unused = {"detect": maps, "tensor": boxes | maps | pixels}.get(self.task, boxes)
        if given := [option for option, value in unused.items() if value]:
            raise InputError(f"--task {self.task} has no use for {', '.join(given)}. Leave that out, or change --task.")

    def read_plugins(self) -> dict[str, bytes]:
        """The user's plugin libraries, by their names in the bundle."""
        paths = [Path(path) for path in self.plugins]
        if len({path.name for path in paths if ".so" in path.suffixes}) < len(paths):
            raise InputError("Each --plugin must be a .so library with a file name of its own. Rename it.")
        try:
            return {path.name: path.read_bytes() for path in paths}
        except OSError as error:
            raise InputError(f"The plugin {error.filename} cannot be read: {error.strerror}. Check the path.") from None


def parse_outputs(outputs: Mapping[str, str] | str | None) -> dict[str, str] | None:
    """From a mapping, or from text such as road=mask,depth=values."""
    if isinstance(outputs, str):
        outputs = dict(entry.rpartition("=")[::2] for entry in outputs.split(",") if entry.strip())
    return None if outputs is None else {name.strip(): str(kind).strip().lower() for name, kind in outputs.items()}


def parse_scaling(ends: Sequence[float] | str | None) -> Scaling | None:
    """From two counts, or from text such as 7000:9000 or 1%:99%."""
    if ends is None:
        return None
    try:
        words = ends.replace(",", ":").replace(" ", "").split(":") if isinstance(ends, str) else list(map(str, ends))
        percentiles = all(word.endswith("%") for word in words)
        low, high = (float(word.removesuffix("%") if percentiles else word) for word in words)
        if not percentiles and high <= 100:
            raise ValueError("no sensor's counts end so low: these are percentiles without their signs")
        return Scaling(low, high, percentiles)
    except (ValueError, TypeError):
        raise InputError(
            f"--thermal is {ends!r}. Pass the counts that are black and white, up to 65535, such as 7000:9000,"
            " or percentiles of each frame, such as 0%:100%."
        ) from None


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}. Pass a whole number from {least} to {most}.")
