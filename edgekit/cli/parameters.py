"""Arguments that several commands take."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A bundle, or an ONNX file, which is converted once.")]
Device = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda|dla:N", help="auto: the GPU, or the CPU where there is none.")
]
Conf = Annotated[float, typer.Option(help="The confidence that a detection must exceed, from 0 to 1.")]
