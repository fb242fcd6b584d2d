"""`edgekit package`"""

from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import console
from edgekit.cli.parameters import BundlePath, Conf


def command(
    bundle: BundlePath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    target: Annotated[str, typer.Option("--for", metavar="triton|deepstream", help="What will run it.")] = "triton",
    conf: Conf = None,
) -> None:
    """Write a self-contained ONNX model, as a Triton model repository or with a DeepStream configuration."""
    from edgekit.arguments import fraction
    from edgekit.bundle import with_one_version
    from edgekit.serving.packaging import package

    conf = None if conf is None else fraction("--conf", conf)
    opened, (graph, checked) = with_one_version(bundle, lambda one: (one, package(one, target.lower(), output, conf)))
    recipe = opened.manifest.spec.recipes[0]
    fit = recipe.fit if recipe.fit == "stretch" else f"{recipe.fit}, padded with {recipe.pad}"
    console.say(f"Input   {recipe.width}x{recipe.height} {recipe.color.upper()} planes from 0 to 255; {fit}")
    console.say("Output  scores, class ids, and boxes as y1, x1, y2, x2 in shares of the input, best first")
    if target.lower() == "deepstream" and recipe.fit != "stretch" and recipe.pad:
        console.note("DeepStream pads with black, which moves scores a little. --frame leaves less padding.", "yellow")
    if (head := opened.manifest.spec.head) and head.extras:
        console.note(f"The package gives only boxes. For the model's {head.extras}, use Detector.", "yellow")
    if not checked:
        console.note("The boxes were not checked: the model finds nothing in the self-test's frames.", "yellow")
    console.say(f"Wrote {output}, with the {graph.precision.upper()} graph.", "bold")
