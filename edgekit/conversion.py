"""The door to the compiler, which is imported only when there is something to convert."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from edgekit.bundle import Bundle, Precision, Task, cache_folder, write_file
from edgekit.errors import BundleError, ModelError, VerificationError, needing_extras
from edgekit.progress import Progress, silent

if TYPE_CHECKING:
    from edgekit.runtime.cpu.postprocess import DecodeFunction

log = logging.getLogger("edgekit")

StrPath = str | os.PathLike[str]

_CODE = ("bundle", "compiler", "layers", "runtime")  # the packages that shape a bundle


def convert(
    model: StrPath,
    output: StrPath,
    precision: Precision = "fp16",
    calib: StrPath | None = None,
    frame: tuple[int, int] | str | None = None,
    *,
    task: Task = "detect",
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
    from edgekit.runtime.arguments import parse_size, refuse_camera

    for path in (model, output):
        refuse_camera(path, "Name a file.")
    with needing_extras():
        from edgekit.compiler.convert import convert as compile_model
        from edgekit.compiler.recipes import Overrides
        from edgekit.compiler.settings import Settings, parse_outputs, parse_scaling

        settings = Settings(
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
    from edgekit.runtime.arguments import refuse_camera

    refuse_camera(path, "Name a file.")
    with needing_extras():
        from edgekit.layers.export import export as export_module

        return export_module(module, example, path, **options)


def cached_bundle(model: StrPath) -> Bundle:
    """The default bundle of a source model, converted once for each content of its files and of edgekit's code."""
    path, beside = Path(model), ""
    if os.fspath(model).startswith("hf://"):
        with needing_extras():
            from edgekit.compiler.source.hub import fetch

            path, metadata = fetch(os.fspath(model).removeprefix("hf://"), None)
        beside = json.dumps(metadata)
    entry = _CacheEntry(path, beside)
    try:
        bundle = _open_whole(entry.place())
    except (OSError, ValueError, msgspec.DecodeError, BundleError):
        return _convert_into_cache(model, entry)
    if "assumed" in bundle.manifest.spec.origins.values():
        for note in bundle.manifest.report["source_notes"]:
            log.warning("%s", note)
    return bundle


def _open_whole(place: Path) -> Bundle:
    bundle = Bundle.open(place)
    bundle.check_files()
    return bundle


class _CacheEntry(NamedTuple):
    """Its paths follow what the files hold at the moment of asking."""

    path: Path
    beside: str  # whatever else describes the model

    def listing(self) -> Path:
        """The note of which weight files this ONNX file names, which saves parsing it."""
        if not self.path.is_file():
            raise FileNotFoundError(self.path)
        return cache_folder() / "bundles" / f"{_digest([self.path], _code_digest() + self.beside)}.json"

    def place(self) -> Path:
        listing = self.listing()
        weights = [self.path.parent / name for name in msgspec.json.decode(listing.read_bytes(), type=list[str])]
        return listing.with_name(f"{_digest(weights, listing.stem)}.edgekit")


def _convert_into_cache(model: StrPath, entry: _CacheEntry) -> Bundle:
    from filelock import FileLock

    with needing_extras():
        from edgekit.compiler.graphs import weight_files
        from edgekit.compiler.source.files import load

    load(entry.path)  # says what is wrong with the file
    try:
        listing = entry.listing()
        listing.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(listing.with_suffix(".lock")):
            write_file(listing, json.dumps(weight_files(entry.path)).encode())
            place = entry.place()
            with suppress(BundleError):  # another process may have made it meanwhile
                return _open_whole(place)
            shutil.rmtree(place, ignore_errors=True)
            place.unlink(missing_ok=True)  # where it was no folder
            log.info("Converting %s once, into %s.", model, place)
            try:
                bundle = convert(model, place, build=False)
            except VerificationError as error:  # a Detector has no precision to choose
                log.warning("%s It is converted in FP32 instead.", error)
                bundle = convert(model, place, "fp32", build=False)
            if entry.listing() != listing or entry.place() != place:
                shutil.rmtree(place)
                raise ModelError(f"{model} changed while it was being converted. Try again once it is written.")
            return bundle
    except OSError as error:
        raise BundleError(f"The bundle cannot be cached: {error}. Set EDGEKIT_CACHE to a writable folder.") from None


@cache
def _code_digest() -> str:
    return _digest(sorted(file for folder in _CODE for file in Path(__file__).with_name(folder).rglob("*.py")), "")


def _digest(files: Sequence[Path], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:32]
