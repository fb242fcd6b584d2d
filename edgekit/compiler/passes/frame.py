"""Fitting the input to the camera, so that the network spends nothing on padding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from edgekit.backends.executor import Sample
from edgekit.bundle import Head, Level, Recipe, Span
from edgekit.compiler.calibration.lazy import mapped
from edgekit.compiler.heads import Analysis
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.passes.shapes import with_input_shapes
from edgekit.compiler.verify import Results, check_same_objects
from edgekit.errors import ModelError

Resize = Callable[[Network, tuple[int, int]], Network]

_USUAL_STRIDE = 32
_FRAMES_CHECKED = 6


def fitted_size(network: Network, frame: tuple[int, int]) -> tuple[int, int]:
    """The smallest input that holds such a frame at the scale that it has now."""
    recipe, head = network.spec.recipes[0], network.spec.head
    if recipe.fit == "stretch":
        raise ModelError("the model stretches frames, so there is no padding to remove")
    strides = [round(max(level.stride)) for level in head.levels if level.rows > 1] if head else []
    step = max([*strides, math.gcd(_USUAL_STRIDE, recipe.width, recipe.height)])
    picture = recipe.place(*frame)
    return min(recipe.width, -(-picture.width // step) * step), min(recipe.height, -(-picture.height // step) * step)


def export_at_fitted_size(recognised: Analysis, network: Network, frame: tuple[int, int]) -> Network:
    """For a source that takes any size."""
    old, size = network.spec.recipes[0], fitted_size(network, frame)
    if size == (old.width, old.height):
        return network
    resized = recognised.resized(*size).network
    return replace(resized, spec=replace(resized.spec, frame=frame))


def fit_frame(network: Network, frame: tuple[int, int]) -> Network:
    """Raises ModelError, with the cause, where the result would not provably be the same network."""
    spec, old = network.spec, network.spec.recipes[0]
    width, height = fitted_size(network, frame)
    if (width, height) == (old.width, old.height):
        return network
    if spec.head is None:
        raise ModelError("its decode function may depend on the input's size")
    if any(level.rows == 1 for level in spec.head.levels):
        raise ModelError("its boxes are decoded inside the graph, with constants made for the old size")
    if any((recipe.width, recipe.height, recipe.fit) != (old.width, old.height, old.fit) for recipe in spec.recipes):
        raise ModelError("its inputs differ in size")
    recipes = tuple(replace(recipe, width=width, height=height) for recipe in spec.recipes)
    shapes = {recipe.input: (network.fixed_batch or 1, *recipe.shape) for recipe in recipes}
    model = with_input_shapes(network.proto, shapes, free_batch=False)
    head = _resized_head(spec.head, old, recipes[0])
    return replace(network, model=model, spec=replace(spec.with_recipes(recipes).with_head(head), frame=frame))


def check_fitted(before: Network, after: Network, samples: Samples, frame: tuple[int, int]) -> None:
    """Both networks must find much the same in the user's frames, cut to the camera's shape.

    Generated frames are no evidence here: what a network imagines in them changes with the slightest cause.
    """
    crops = mapped(partial(cropped, frame=frame), samples[:_FRAMES_CHECKED])
    check_same_objects(Results.of(before, crops), Results.of(after, crops))


def cropped(images: Sample, frame: tuple[int, int]) -> Sample:
    """The largest middle part of each image that has the frame's shape."""
    crops = []
    for image in images:
        left, top, width, height = Recipe("", image.shape[1], image.shape[0]).place(*frame)
        crops.append(image[top : top + height, left : left + width])
    return crops


def _resized_head(head: Head, old: Recipe, new: Recipe) -> Head:
    grids = {
        level: replace(
            level, columns=-(-level.columns * new.width // old.width), rows=-(-level.rows * new.height // old.height)
        )
        for level in head.levels
    }
    levels = [resized.with_spans(lambda span: _moved(span, head, grids)) for resized in grids.values()]
    return replace(head, levels=tuple(levels))


def _moved(span: Span, head: Head, grids: Mapping[Level, Level]) -> Span:
    """Where levels share an output, each starts after the new cells of those before it."""
    earlier = {
        other.cell: resized.cells
        for level, resized in grids.items()
        for other, _ in head.spans(level)
        if other.output == span.output and other.cell < span.cell
    }
    return replace(span, cell=sum(earlier.values()))
