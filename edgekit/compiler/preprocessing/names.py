"""The names of a model's classes."""

from edgekit.bundle import Origin
from edgekit.errors import ModelError
from edgekit.media.coco_names import coco_names


def names_for(classes: int, names: tuple[str, ...] | None, origin: Origin | None) -> tuple[tuple[str, ...], str | None]:
    """The names, and a note where they are assumed."""
    if names and len(names) != classes:
        whose = "The model's metadata has" if origin == "read" else "You gave"
        raise ModelError(
            f"{whose} {len(names)} class names, but the model's head has {classes} classes."
            " Pass one name for each class with --names, leaving out any background class."
        )
    if names:
        return names, None
    if coco := coco_names(classes):
        return coco, f"The model names no classes. It has {classes}, so COCO's are assumed; --names sets others."
    return tuple(f"class{number}" for number in range(classes)), "The model names no classes; --names sets them."
