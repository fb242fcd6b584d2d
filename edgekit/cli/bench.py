"""`edgekit bench`"""

import math
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgekit.cli import console
from edgekit.cli.parameters import Conf, Device, Model
from edgekit.errors import InputError

if TYPE_CHECKING:
    from edgekit.benchmark.bench_report import Report
    from edgekit.bundle import Scaling

_FRAMES = 8
_FULL_HD = (1920, 1080)


def command(
    model: Model,
    source: Annotated[
        str | None, typer.Option(metavar="PATH", help="An image, folder or video to time on, not generated frames.")
    ] = None,
    frame: Annotated[
        str | None, typer.Option(metavar="WxH", help="The frames' size: else the source's, the bundle's or 1920x1080.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Calls in each loop.")] = 100,
    fps: Annotated[float, typer.Option(help="The camera's pace; 0 leaves that run out.")] = 30,
    seconds: Annotated[float, typer.Option(help="The length of the overlapped and the paced run.")] = 3,
    deadline: Annotated[
        float | None, typer.Option(metavar="MS", min=0.01, help="For counting cameras. Default: one frame's time.")
    ] = None,
    conf: Conf = 0.25,
    device: Device = "auto",
    compare: Annotated[Path | None, typer.Option(metavar="FILE", help="An earlier run's JSON, to show beside.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
) -> None:
    """Time a model from frame to result, in a tight loop and at a camera's pace."""
    from edgekit.arguments import parse_size
    from edgekit.benchmark.bench_report import Report, conditions, resident_megabytes
    from edgekit.benchmark.latency import measure
    from edgekit.media.limits import MAX_PIXELS

    if not (fps == 0 or 0.01 <= fps <= 10_000) or not 0 < seconds < math.inf:
        raise InputError(f"A run of {seconds:g} s at {fps:g} fps is not possible. Give positive --seconds and --fps.")
    if compare and as_json:
        raise InputError("--compare makes a table, and --json saves a run. Use one at a time.")
    size = parse_size("frame", frame)
    if size and math.prod(size) > MAX_PIXELS:
        raise InputError(f"--frame {frame} has more than the limit of {MAX_PIXELS:,} pixels. Pass a smaller size.")
    earlier = Report.read(compare) if compare else None
    with _open(model, conf, device) as detector, console.progress_bar() as progress:
        spec = detector.bundle.manifest.spec
        frames = _read(source, size, spec.scaling) if source else _generate(size or spec.frame or _FULL_HD)
        inputs = [recipe.input for recipe in spec.recipes]
        samples = frames if len(inputs) == 1 else [dict.fromkeys(inputs, one) for one in frames]
        report = Report(
            **vars(measure(detector, samples, runs, fps, seconds, progress, deadline)),
            model=model,
            device=detector.device,
            precision=detector.precision,
            frame=", ".join(dict.fromkeys(f"{one.shape[1]}x{one.shape[0]}" for one in frames)),
            source=source or "generated frames",
            conf=conf,
            memory_mb=resident_megabytes(),
            machine=conditions(detector.device),
        )
    if as_json:
        console.print_json(asdict(report))
    else:
        _print(report, earlier)


def _open(model: str, conf: float, device: str) -> Any:
    from edgekit import Detector, Enhancer, Segmenter
    from edgekit.runtime.loading import open_bundle

    task = open_bundle(model).manifest.spec.task if Path(model).is_dir() else "detect"
    if task == "tensor":
        raise InputError(f"{model} takes tensors, and bench times frames. On a GPU, `edgekit build` times its network.")
    if task == "detect":
        return Detector(model, conf, device=device)
    return (Segmenter if task == "segment" else Enhancer)(model, device)


def _read(source: str, size: tuple[int, int] | None, scaling: "Scaling | None") -> list[Any]:
    import cv2

    from edgekit.media.cameras import refuse_camera
    from edgekit.video.sources import find_sources, read_frames

    refuse_camera(source, "Record some of it, and pass that as --source.")
    with closing(read_frames(find_sources([source]), console.note, scaling)) as read:
        frames = [cv2.resize(one.pixels, size) if size else one.pixels for one in islice(read, _FRAMES)]
    if not frames:
        raise InputError(f"{source} gave no frame. Choose another --source.")
    return frames


def _generate(size: tuple[int, int]) -> list[Any]:
    import cv2

    from edgekit.sample import scene

    return [cv2.resize(scene(seed).image, size) for seed in range(_FRAMES // 2)]


def _print(report: "Report", earlier: "Report | None") -> None:
    settings_before = earlier.settings() if earlier else {}
    for key, value in report.settings().items():
        before = settings_before.get(key, value)
        console.say(f"{key}: {value}" + (f" (earlier: {before})" if before != value else ""))
    console.say("")
    figures = report.figures()
    if not earlier:
        console.print_table(["Figure", "Value"], [(name, _number(value)) for name, value in figures.items()])
        return
    rows = []
    for name, now in figures.items():
        then = earlier.figures().get(name)
        rows.append((name, _number(now), _number(then), f"{now / then - 1:+.1%}" if then else ""))
    console.print_table(["Figure", "Now", "Earlier", "Change"], rows)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
