"""What a conversion tells the user about itself."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from edgekit.compiler.network import Network
from edgekit.compiler.passes import BATCH, FRAME
from edgekit.compiler.passes.frame import fit_frame, fitted_size
from edgekit.compiler.passes.rewriting import Rewriter
from edgekit.errors import ModelError


def on_rewrites(rewriter: Rewriter) -> Iterator[str]:
    spec = rewriter.network.spec
    for name, cause in rewriter.dropped.items():
        if name == FRAME:
            yield f"The input stays {spec.recipes[0].width}x{spec.recipes[0].height} in spite of --frame: {cause}."
        elif name == BATCH:
            yield f"The batch stays {spec.batch}: {cause}. Export with a free batch axis to change it."
        else:
            yield f'The rewrite "{name}" was left out, and the graph kept as it was: {cause}.'


def on_classes(names: Sequence[str]) -> str:
    ids = ", ".join(f"{index} {name}" for index, name in enumerate(names))
    return f"The class ids are now {ids}. An object of a removed class may be reported as a similar one that stays."


def on_frame_size(network: Network, resizable: bool, sizes: Collection[tuple[int, int]]) -> Iterator[str]:
    """A suggestion only, since frames of another shape would pay for it."""
    if len(sizes) != 1:
        return
    [(width, height)] = sizes
    recipe = network.spec.recipes[0]
    with suppress(ModelError):
        size = fitted_size(network, (width, height))
        saved = 1 - size[0] * size[1] / (recipe.width * recipe.height)
        if saved:
            if not resizable:
                fit_frame(network, (width, height))
            yield (
                f"All calibration frames are {width}x{height}. If the camera's are too, --frame {width}x{height}"
                f" makes the input {size[0]}x{size[1]}, which saves {saved:.0%} of the network's work."
            )
