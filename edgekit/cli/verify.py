from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import console
from edgekit.cli.options import Device


def command(
    bundle: Annotated[Path, typer.Argument(help="A bundle made by `edgekit convert`.")],
    device: Device = "auto",
) -> None:
    """Check every file of a bundle and run its self-test on this machine. Nothing is built or changed."""
    from edgekit.runtime.loading import verify

    loaded, verdict = verify(bundle, device)
    console.say(f"{verdict} ({loaded.graph.precision.upper()}, {loaded.device})")
