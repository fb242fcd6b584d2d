"""Resizing the input, to a given size or so that no work is spent on padding, and checking the result."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.backends.executor import Sample
from edgekit.bundle import Head, Level, ModelSpec, Recipe, Span
from edgekit.compare.comparison import EXACT, RESIZED, Check, Comparison
from edgekit.compare.output_summary import rms, spread
from edgekit.compiler.calibration.lazy import mapped
from edgekit.compiler.network import Analysis, Network, Results, Samples
from edgekit.compiler.passes.attention_padding import resized_softmaxes, restore_padding
from edgekit.compiler.passes.shapes import with_input_shapes
from edgekit.compiler.synthetic import generated_for, images_of, saturated_frame, with_images
from edgekit.errors import ModelError, VerificationError, option
from edgekit.tasks.detection.decode import channels_of, level_boxes

Resize = Callable[[Network, tuple[int, int]], Network]

Grid = NDArray[Any]
"""Values by channel, row and column."""

_USUAL_STRIDE = 32
_FRAMES_CHECKED = 6


def fitted_size(network: Network, frame: tuple[int, int]) -> tuple[int, int]:
    """Return the smallest input that holds such a frame at the scale that it has now."""
    recipe, step = network.spec.recipes[0], _largest_stride(network.spec)
    if recipe.fit == "stretch":
        raise ModelError("the model stretches frames, so there is no padding to remove")
    placed = recipe.place(*frame)
    return min(recipe.width, -(-placed.width // step) * step), min(recipe.height, -(-placed.height // step) * step)


def export_at_fitted_size(analysis: Analysis, network: Network, frame: tuple[int, int]) -> Network:
    """Return the network at the fitted size, for a source model that takes any size.

    One with attention is left as it is for `fit_frame`, which needs the shapes that the simplifier folds.
    """
    old, size = network.spec.recipes[0], fitted_size(network, frame)
    if size == (old.width, old.height):
        return network
    assert analysis.at_size
    resized = analysis.at_size(size)
    return network if resized_softmaxes(network, resized) else replace(resized, spec=replace(resized.spec, frame=frame))


def fit_frame(network: Network, frame: tuple[int, int]) -> Network:
    """Rewrite a graph of a fixed size for the fitted size. Its attention keeps the padding in view."""
    if (fitted := resize(network, fitted_size(network, frame))) is network:
        return network
    return replace(restore_padding(network, fitted, frame), spec=replace(fitted.spec, frame=frame))


def resize(network: Network, size: tuple[int, int]) -> Network:
    """Rewrite a graph of a fixed size for another.

    Raises ModelError, with the cause, if the graph holds anything that was made for the old size.
    """
    spec, old, (width, height) = network.spec, network.spec.recipes[0], size
    if size == (old.width, old.height):
        return network
    if spec.head is None:
        raise ModelError("its decode function may depend on the input's size")
    if any(level.rows == 1 for level in spec.head.levels):
        raise ModelError("its boxes are decoded inside the graph, with constants made for the old size")
    if any((recipe.width, recipe.height, recipe.fit) != (old.width, old.height, old.fit) for recipe in spec.recipes):
        raise ModelError("its inputs differ in size")
    step = _largest_stride(spec)
    if any(side % step and side != was for side, was in ((width, old.width), (height, old.height))):
        raise ModelError(f"its sides must be multiples of its largest stride, {step}")
    recipes = tuple(replace(recipe, width=width, height=height) for recipe in spec.recipes)
    shapes = {recipe.input: (network.fixed_batch or 1, *recipe.shape) for recipe in recipes}
    model = with_input_shapes(network.model, shapes, free_batch=False)
    head = _resized_head(spec.head, old, recipes[0])
    return replace(network, model=model, spec=spec.with_recipes(recipes).with_head(head))


def check_fitted(before: Network, after: Network, samples: Samples) -> None:
    """Raise VerificationError unless a network with one side resized is shown to compute what it did before.

    The heads' raw outputs are compared on a generated image, and the detections on the user's frames, at one
    scale. Neither comparison may fail, and at least one must have seen something. Detections in generated
    frames are of no use, since they change with the slightest cause.
    """
    cells = _compare_shared_cells(*sorted((before, after), key=lambda one: -math.prod(one.spec.recipes[0].shape)))
    sides = zip((before, after), comparable(before.spec, after.spec, samples[:_FRAMES_CHECKED]), strict=True)
    ours, theirs = (Results.of(network, frames).observations for network, frames in sides)
    detections = before.task.comparator.compare_results(ours, theirs, RESIZED)
    # So few detections that all of them may be missed show nothing.
    seen = cells.seen + (detections.seen if detections.seen > RESIZED.spare_misses else 0)
    both = replace(cells.including(detections), seen=seen)
    if not (both.seen or both.failures):
        raise VerificationError(
            "the resized network cannot be checked on generated frames, so it needs frames with objects in"
            f" {option('calib')}"
        )
    both.require()


def comparable(before: ModelSpec, after: ModelSpec, samples: Samples) -> tuple[Samples, Samples]:
    """Return the samples for each of two inputs, such that both see each object at one scale and in one place."""
    if [one.shape for one in before.inputs] == [one.shape for one in after.inputs]:
        return samples, samples
    old, new, frame = before.recipes[0], after.recipes[0], after.frame

    def changed(change: Callable[[Sample], Sample]) -> Samples:
        return mapped(lambda one: with_images(before, one, change(images_of(before, one))), samples)

    if frame and old.place(*frame)[2:] == new.place(*frame)[2:]:
        crops = changed(lambda images: cropped(images, frame))
        return crops, crops
    shared = Recipe("", min(old.width, new.width), min(old.height, new.height))

    def padded_for(recipe: Recipe) -> Samples:
        return changed(lambda images: [_padded(_fitted_into(image, shared), recipe) for image in images])

    return padded_for(old), padded_for(new)


def _fitted_into(image: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    return cv2.resize(image, recipe.place(*image.shape[1::-1])[2:])


def _padded(image: NDArray[Any], recipe: Recipe) -> NDArray[Any]:
    """Pad an image to the input's size, at the bottom and on the right."""
    margins = (0, recipe.height - image.shape[0]), (0, recipe.width - image.shape[1]), (0, 0)
    return np.pad(image, margins[: image.ndim], constant_values=recipe.pad)


def suggest_frame(network: Network, resizable: bool, sizes: Collection[tuple[int, int]]) -> Iterator[str]:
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


def _largest_stride(spec: ModelSpec) -> int:
    recipe, levels = spec.recipes[0], spec.head.levels if spec.head else ()
    strides = [round(max(level.stride)) for level in levels if level.rows > 1]
    return max([*strides, math.gcd(_USUAL_STRIDE, recipe.width, recipe.height)])


def cropped(images: Sample, frame: tuple[int, int]) -> Sample:
    """Cut each image to its largest middle part that has the frame's shape."""
    crops = []
    for image in images:
        left, top, width, height = Recipe("", image.shape[1], image.shape[0]).place(*frame)
        crops.append(image[top : top + height, left : left + width])
    return crops


def _compare_shared_cells(before: Network, after: Network) -> Comparison:
    """Compare the heads' outputs, cell by cell, on one image that fills the new input and part of the old.

    The old network sees the image three times: at the top of its input, at the bottom, and at the top above padding.
    Where the width was reduced, read left for top. `_check_grid` says how these runs set the limit. Where the input
    was enlarged, the larger network takes the part of the old one.
    """
    spec, head, old, new = before.spec, before.spec.head, before.spec.recipes[0], after.spec.recipes[0]
    axis, length, full = (0, new.height, old.height) if new.height < old.height else (1, new.width, old.width)
    offset = full - length
    one_size = all((recipe.width, recipe.height) == (old.width, old.height) for recipe in spec.recipes)
    if not head or any(level.rows == 1 for level in head.levels) or not one_size or offset % _largest_stride(spec):
        return Comparison([], 0.0, 0)  # the networks share no grid of cells
    [sample] = generated_for(spec, [(old.width, old.height)], saturated_frame)
    images = images_of(spec, sample)

    def run(network: Network, change: Callable[[NDArray[Any]], NDArray[Any]]) -> dict[str, Grid]:
        grids = _grids(network, with_images(spec, sample, map(change, images)), head)
        return {name: grid.swapaxes(1, 1 + axis) for name, grid in grids.items()}

    def cut(image: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(image[: new.height, : new.width])

    top = run(before, lambda image: image)
    bottom = run(before, lambda image: np.roll(image, offset, axis))
    padded = run(before, lambda image: _padded(cut(image), old))
    before.unload()
    checks, seen = [], 0
    for name, grid in run(after, cut).items():
        rows = grid.shape[1]
        start = round(offset * rows / length)
        runs = top[name][:, :rows], bottom[name][:, start : start + rows], padded[name][:, :rows]
        check, is_sensitive = _check_grid(name, grid, *runs)
        checks.append(check)
        seen += is_sensitive
    return Comparison([check for check in checks if not check.passed][:1] or checks, 0.0, seen)


def _check_grid(name: str, candidate: Grid, top: Grid, bottom: Grid, padded: Grid) -> tuple[Check, bool]:
    """Check one grid of the new network against the old network's three runs. Also say if a fault could show in it.

    A cell's value depends on how far the input's borders are, so no run is equal to the candidate. Its upper half is
    compared with `top` and its lower half with `bottom`. Each cell then has the same near border on both sides, and
    differs only by the far border and by what lay beyond it. The old network itself shows how much that can matter:
    `top` and `bottom` differ in the middle rows by both borders, and `top` and `padded` by what lies beyond.
    Where neither reaches the cells, the limit is that of an exact rewrite.
    """
    rows = candidate.shape[1]
    half, middle = (rows + 1) // 2, slice(rows // 4, rows - rows // 4)
    expected = np.concatenate([top[:, :half], bottom[:, half:]], axis=1)
    effect = max(rms(top[:, middle], bottom[:, middle]), rms(top[:, :half], padded[:, :half]))
    # The root-mean-square of n random values is uncertain by about 1/sqrt(n) of itself, and four times that is allowed.
    limit = effect * (1 + 4 / math.sqrt(expected.size)) + EXACT.max_error * (scale := spread([expected]))
    error = rms(expected, candidate)
    text = f"{name} are off by {error / scale:.1%} of their spread, and the smaller input explains {limit / scale:.1%}"
    constant, shifted = expected.mean(axis=(1, 2), keepdims=True), np.roll(expected, 1, axis=2)
    is_sensitive = limit < min(rms(expected, constant), rms(expected, shifted))
    return Check(name, error <= limit < np.inf, text), is_sensitive


@np.errstate(over="ignore", invalid="ignore")
def _grids(network: Network, sample: Sample, old_head: Head) -> dict[str, Grid]:
    """Run a network, and return all that its head reads, and each box's centre relative to its cell."""
    outputs, head = network.run(sample), network.spec.head
    assert head
    grids = {}
    for index, (level, old_level) in enumerate(zip(head.levels, old_head.levels, strict=True)):
        shape = -1, level.rows, level.columns
        parts = ["box channels", "class scores", *["objectness scores"] * bool(level.objectness), "extra channels"]
        for part, (span, channels) in zip(parts, head.spans(level), strict=False):
            grids[f"the {part} of level {index}"] = channels_of(outputs, span, level, channels).reshape(shape)
        centres = level_boxes(outputs, head, level, np.arange(level.cells)).reshape(-1, 2, 2).mean(axis=1)
        in_cells = (centres / old_level.stride).T.reshape(shape)
        grids[f"the box centres of level {index}"] = in_cells - np.indices(shape[1:])[::-1]
    if head.extras and head.extras.prototypes:
        grids["the mask prototypes"] = outputs[head.extras.prototypes]
    return grids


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
    """Return a span at the new size. Where levels share an output, it starts after the cells of those before it."""
    earlier = {
        other.cell: resized.cells if other.cells(level.cells).stop <= span.cell else 1
        for level, resized in grids.items()
        for other, _ in head.spans(level)
        if other.output == span.output and other.cell < span.cell
    }
    return replace(span, cell=sum(earlier.values()))
