"""What a conversion tells the user about itself."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from edgekit.compiler.network import Network
from edgekit.compiler.passes import BATCH, FRAME
from edgekit.compiler.passes.frame import fit_frame, fitted_size
from edgekit.compiler.passes.rewriting import Rewriter
from edgekit.errors import ModelError, option


def on_rewrites(rewriter: Rewriter) -> Iterator[str]:
    """Yield a note for each rewrite that was dropped."""
    spec = rewriter.network.spec
    for name, cause in rewriter.dropped.items():
        if name == FRAME:
            size = f"{spec.recipes[0].width}x{spec.recipes[0].height}"
            yield f"The input stays {size} in spite of {option('frame')}: {cause}."
        elif name == BATCH:
            yield f"The batch stays {spec.batch}: {cause}. Export with a free batch axis to change it."
        else:
            yield f'The rewrite "{name}" was left out, and the graph kept as it was: {cause}.'


def on_classes(names: Sequence[str]) -> str:
    """Return the note for a model whose classes were pruned to these."""
    ids = ", ".join(f"{index} {name}" for index, name in enumerate(names))
    return f"The class ids are now {ids}. An object of a removed class may be reported as a similar one that stays."


def on_frame_size(network: Network, resizable: bool, sizes: Collection[tuple[int, int]]) -> Iterator[str]:
    """Suggest fitting the input, if all frames have one size. It is no default, as other shapes would lose detail."""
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
                f"All calibration frames are {width}x{height}. If the camera's are too,"
                f" {option('frame', f'{width}x{height}')} makes the input {size[0]}x{size[1]}, which saves"
                f" {saved:.0%} of the network's work."
            )
