"""`edgekit convert`"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from edgekit.cli import console
from edgekit.cli import recipe_options as given

if TYPE_CHECKING:
    from edgekit.bundle import Manifest, ModelSpec, TaskName
    from edgekit.compiler.pipeline import Converted


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/name.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="BUNDLE", help="Default: MODEL.edgekit, in this folder.")
    ] = None,
    precision: Annotated[str, typer.Option(metavar="fp16|int8|fp32", help="INT8 needs --calib.")] = "fp16",
    calib: given.Calib = None,
    task: given.Task = "detect",
    outputs: given.Outputs = None,
    thermal: given.Thermal = None,
    frame: Annotated[str | None, typer.Option(metavar="WxH", help="Fit the input to this camera's frames.")] = None,
    batch: Annotated[int, typer.Option(metavar="N", help="The most frames in one run.")] = 1,
    classes: Annotated[str | None, typer.Option(metavar="A,B", help="Keep only these, by name or id.")] = None,
    max_drop: Annotated[
        float, typer.Option(metavar="POINTS", help="What INT8 may lose: mAP50-95, for a detector.")
    ] = 0.5,
    conf: Annotated[float, typer.Option(metavar="X", help="The deployed threshold, at which INT8 is judged.")] = 0.25,
    coco: Annotated[Path | None, typer.Option(metavar="FILE", help="COCO labels to measure INT8's loss on.")] = None,
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="The labelled images. Default: --calib.")] = None,
    worst_frames: Annotated[int, typer.Option(metavar="N", help="Show INT8's worst frames in the report.")] = 0,
    keep_frames: Annotated[int, typer.Option(metavar="N", help="Store calibration frames in the self-test.")] = 0,
    plugin: Annotated[list[Path] | None, typer.Option(metavar="LIB.so", help="A TensorRT plugin library.")] = None,
    build: Annotated[bool, typer.Option(help="Build this machine's engine, where TensorRT is present.")] = True,
    dla: Annotated[int | None, typer.Option(metavar="N", help="Prepare for, and build on, this DLA core.")] = None,
    color: given.Color = None,
    mean: given.Mean = None,
    std: given.Std = None,
    fit: given.Fit = None,
    names: given.Names = None,
    size: given.Size = None,
    recipe: given.RecipeFile = None,
) -> None:
    """Make a verified bundle of a trained model, and an engine where TensorRT is present."""
    from edgekit.arguments import parse_size
    from edgekit.compiler.options import ConvertOptions, parse_outputs, parse_scaling
    from edgekit.compiler.pipeline import convert
    from edgekit.runtime.build import refuse_fallback

    settings = ConvertOptions(
        precision=precision.lower(),
        calib=calib,
        frame=parse_size("frame", frame),
        task=cast("TaskName", task.lower()),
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
        plugins=plugin or (),
        build=build,
        dla=dla,
        overrides=given.overrides(color, mean, std, fit, names, size, recipe),
    )
    output = output or Path(f"{Path(model).name.removesuffix('.onnx')}.edgekit")
    with console.progress_bar() as progress:
        converted = convert(model, output, settings, progress)
    show(converted, output)
    if build:
        refuse_fallback(converted.bundle, dla)


def show(converted: "Converted", output: Path) -> None:
    from edgekit.compiler.bundle_builder import REPORT_PAGE

    manifest = converted.bundle.manifest
    for note in (*manifest.report["notes"], *manifest.report["blockers"]):
        console.note(note, "yellow")
    print_pairs(_summary(manifest))
    for line in converted.engine_lines:
        console.say(line)
    console.say(
        f"Wrote {output}." + f" Its report is {output / REPORT_PAGE}." * (REPORT_PAGE in manifest.files), "bold"
    )


def _summary(manifest: "Manifest") -> Iterator[tuple[str, str]]:
    spec, report = manifest.spec, manifest.report
    classes = f"{len(spec.names)} class{'es' * (len(spec.names) != 1)}"
    extras = f", {spec.head.extras}" if spec.head and spec.head.extras else ""
    if spec.task == "detect":
        yield "Head", f"{spec.head.family if spec.head else 'your decode function'}, {classes}{extras}"
    yield from task_rows(spec)
    sizes = " and ".join(f"{recipe.width}x{recipe.height}" for recipe in spec.recipes)
    fitted = f", fitted to {spec.frame[0]}x{spec.frame[1]} frames" if spec.frame else ""
    if sizes:
        yield "Input", sizes + fitted + f", up to {spec.batch} frames a run" * (spec.batch > 1)
    yield "Rewrites", ", ".join(report["rewrites"]) or "none"
    checked = report["checked"]
    frames = f"{checked['generated_frames']} generated {'samples' if spec.tensors else 'frames'}"
    if checked["frames"]:
        frames += f" and {checked['frames']} of yours"
        frames += f", with {checked['detections']} detections" * (spec.task == "detect")
    yield "Checked on", frames
    if half := report.get("fp16"):
        agreement = "" if half["agreement"] is None else f", {half['agreement']:.1%} of detections agree"
        kept = f", {len(half['kept_in_fp32'])} nodes stay in FP32" * bool(half["kept_in_fp32"])
        yield "FP16", f"outputs within {half['error']:.2%} of their spread{agreement}{kept}"
        yield from ((f"FP16 {label}", text) for label, text in half.get("rows", ()))
    yield from report.get("int8_rows", ())


def task_rows(spec: "ModelSpec") -> Iterator[tuple[str, str]]:
    """What a model that is no detector takes and gives."""
    from edgekit.bundle.spec import RUNNERS

    if spec.task != "detect":
        yield "TaskName", f"{spec.task}, run by edgekit.{RUNNERS[spec.task]}"
    for tensor in spec.tensors:
        shape = ", ".join(map(str, tensor.shape if spec.unbatched else ("N", *tensor.shape)))
        yield "Input", f"{tensor.input}: {tensor.dtype} [{shape}]"
    for one in spec.maps:
        held = (" as logits" if one.logits else " as probabilities") * (one.kind in ("mask", "classes"))
        yield "Output", f"{one.output}: {one.kind}{held}, {one.channels} of {one.width}x{one.height}"
    if spec.scaling:
        yield "16-bit frames", f"{spec.scaling} become 0 to 255"


def print_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    """Labels in one column, and their texts beside them."""
    rows = list(pairs)
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        console.say(f"{label:<{width}}  {text}")
