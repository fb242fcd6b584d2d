"""Models on the Hugging Face Hub: an ONNX file there, or a transformers checkpoint, which is exported."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgekit.bundle import TaskName, cache_folder, sha256, write_file
from edgekit.bundle.writer import writing
from edgekit.compiler.importer.checkpoints import export_checkpoint
from edgekit.compiler.importer.reading import USUAL_SIZE_KEY
from edgekit.compiler.importer.repository import Repository, open_repository
from edgekit.errors import ModelError

_MAIN_FILES = ("model.onnx", "onnx/model.onnx")


def fetch(address: str, size: tuple[int, int] | None, task: TaskName = "detect") -> tuple[Path, dict[str, str]]:
    """The ONNX file of `owner/name[@revision][/file.onnx]`, and the metadata that its configuration amounts to."""
    with open_repository(address) as (repository, named):
        config, processor = repository.settings("config.json"), repository.settings("preprocessor_config.json")
        size = size or (_backbone_size(config, processor) if task == "tensor" else None) or _size_in(processor)
        metadata = _metadata(config, processor)
        if chosen := _onnx_file(repository.name, repository.files, named):
            for weights in {f"{chosen}_data", f"{chosen}.data"}.intersection(repository.files):
                repository.path_of(weights)
            return repository.path_of(chosen), metadata | ({USUAL_SIZE_KEY: json.dumps(size)} if size else {})
        if repository.snapshot and not (config and size):
            raise ModelError("It holds no model.")
    return _exported(repository, config, size, task), metadata


def _exported(repository: Repository, config: dict[str, Any], size: tuple[int, int] | None, task: TaskName) -> Path:
    if not (config and size):
        raise ModelError(
            f"hf://{repository.name} holds neither an ONNX file nor a transformers image model."
            " Export it to ONNX with the code that trained it, and give that file."
        )
    if task not in ("detect", "tensor"):
        raise ModelError(f"A checkpoint is not exported for --task {task}. Export it with edgekit.export first.")
    classifies = "pretrained_cfg" in config or "ForImageClassification" in str(config.get("architectures"))
    kind = "detector" if task == "detect" else "classifier" if classifies else "backbone"
    path = cache_folder() / "exports" / f"{repository.key}-{kind}-{size[0]}x{size[1]}.onnx"
    with suppress(OSError):  # an export that is missing or damaged is made again
        if path.with_suffix(".sha256").read_bytes() == sha256(path.read_bytes()).encode():
            return path
    export_checkpoint(repository.name, repository.revision, size, path, kind, offline=bool(repository.snapshot))
    with writing(path.parent):
        write_file(path.with_suffix(".sha256"), sha256(path.read_bytes()).encode())
    return path


def _onnx_file(repo: str, files: list[str], named: str | None) -> str | None:
    found = [file for file in files if file.lower().endswith(".onnx")]
    wanted = [file for file in ((named,) if named else _MAIN_FILES) if file in found]
    if wanted or (not named and len(found) < 2):
        return next(iter(wanted or found), None)
    raise ModelError(
        f"hf://{repo} holds {', '.join(found) or 'no ONNX file'}. Name one of its files, as in hf://{repo}/FILE.onnx."
    )


def _size_in(processor: dict[str, Any]) -> tuple[int, int] | None:
    """An engine has one size, so a processor that fixes only the shorter side gives a square of that side."""
    size = processor.get("size")
    if not isinstance(size, dict):
        size = {"shortest_edge": size}
    width, height = (
        size.get(side) or size.get(f"max_{side}") or size.get("shortest_edge") for side in ("width", "height")
    )
    return (width, height) if isinstance(width, int) and isinstance(height, int) else None


def _backbone_size(config: dict[str, Any], processor: dict[str, Any]) -> tuple[int, int] | None:
    """timm's own, or that of the processor's central crop."""
    if shape := config.get("pretrained_cfg", {}).get("input_size"):
        return _size_in({"size": {"width": shape[2], "height": shape[1]}})
    return _size_in({"size": processor.get("crop_size")}) if processor.get("do_center_crop") else None


def _metadata(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, str]:
    metadata = {"names": repr(config["id2label"])} if "id2label" in config else {}
    if processor:
        unit = 1 / processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        normalises = processor.get("do_normalize", True)
        recipe: dict[str, Any] = {"color": "rgb", "fit": "stretch"}
        for key, plain in (("mean", [0]), ("std", [1])):
            if values := processor.get(f"image_{key}") if normalises else plain:
                recipe[key] = [round(value * unit, 4) for value in values]
        metadata["edgekit.recipe"] = json.dumps(recipe)
    return metadata
