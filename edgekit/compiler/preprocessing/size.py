"""The size of a model's input."""

from edgekit.bundle import Origin
from edgekit.compiler.importer import SourceModel
from edgekit.errors import ModelError

Size = tuple[int, int]

USUAL_SIDE = 640


def input_size(source: SourceModel, given: Size | None, read: Size | None) -> tuple[Size, Origin]:
    """A fixed axis decides, and an option or metadata that contradicts it is refused."""
    image, claimed = source.inputs[0], given or read
    width, height = claimed or (USUAL_SIDE, USUAL_SIDE)
    size = image.width or width, image.height or height
    if claimed and claimed != size:
        fixed = f"{size[0]}x{size[1]}"
        whose, fix = (
            ("The size is given as", f"Leave the size out, or export the model again at {width}x{height}.")
            if given
            else ("The metadata says", f"If {fixed} is right, pass --size {fixed}; if not, export the model again.")
        )
        raise ModelError(f"{whose} {width}x{height}, but {source.name} takes only {fixed}. {fix}")
    return size, "given" if given else "read" if read or (image.width and image.height) else "assumed"
