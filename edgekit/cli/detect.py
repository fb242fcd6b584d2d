"""`edgekit detect`"""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import console
from edgekit.cli.parameters import Conf, Device, Model
from edgekit.errors import InputError
from edgekit.progress import silent

_SOURCES = "Images, folders, videos, cameras (rtsp://HOST/PATH, usb://0, csi://0) and lists: FILE.txt, env:NAME."
_TILE = "Also look at overlapping tiles of this size, for small objects. auto: the network's own size."
_DECODER = "auto: GStreamer on a Jetson, and FFmpeg elsewhere."


def command(
    model: Model,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=_SOURCES)],
    conf: Conf = 0.25,
    iou: Annotated[float | None, typer.Option(help="The overlap at which NMS drops a box.")] = None,
    max_det: Annotated[int, typer.Option(help="The most detections in one frame.")] = 300,
    classes: Annotated[str | None, typer.Option(metavar="A,B", help="Only these classes, by name or id.")] = None,
    tile: Annotated[str | None, typer.Option(metavar="auto|SIDE|WxH", help=_TILE)] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Save each source with its boxes drawn.")] = None,
    timeout: Annotated[float, typer.Option(help="The seconds of a camera's silence that make an outage.")] = 5.0,
    decoder: Annotated[str, typer.Option(metavar="auto|ffmpeg|gstreamer", help=_DECODER)] = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a frame.")] = False,
) -> None:
    """Find objects in images, folders, videos and cameras. Ctrl-C stops it, and keeps what was saved."""
    from edgekit import Detector, Tiling
    from edgekit.arguments import parse_classes
    from edgekit.cli.detect_run import Run
    from edgekit.media.cameras import refuse_camera
    from edgekit.video.saving import Saver
    from edgekit.video.sources import find_sources

    refuse_camera(model, "Name the model first, then the sources.")
    for value in (classes, tile, save, decoder, device):
        refuse_camera(value, "An option before it lacks its value.")
    tiling = None if tile is None else Tiling.parse(tile)
    inputs = find_sources(sources)
    with ExitStack() as stack:
        detector = stack.enter_context(Detector(model, conf, iou, max_det, device=device))
        wanted = None if classes is None else parse_classes(classes, detector.names)
        saver = stack.enter_context(closing(Saver(save))) if save else None
        # Where the results go to the terminal, they are the progress.
        with_bar = console.stderr.is_terminal and not console.stdout.is_terminal
        progress = stack.enter_context(console.progress_bar()) if with_bar else silent
        run = Run(detector, {"classes": wanted, "tile": tiling}, saver, as_json, progress)
        try:
            run.through(inputs, timeout=timeout, decoder=decoder)
        except KeyboardInterrupt:
            if save or any(source.live for source in inputs):
                run.summarise(save)
            raise
    run.summarise(save)
    if run.failures and len(inputs) == 1:
        raise typer.Exit(1)
    if run.failures:
        undone = "read or saved" if save else "read"
        raise InputError(f"{run.failures} of {len(inputs)} files could not be {undone}. Each is named above.")
