"""Checking what an application passes to a call."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgekit.bundle import Recipe, Scaling
from edgekit.errors import InputError
from edgekit.media.cameras import refuse_camera
from edgekit.runtime.frames import Frame, describe
from edgekit.runtime.inference import FrameSet, Pipeline


def sample_of(
    source: Any, color: str, recipes: Sequence[Recipe], pipeline: Pipeline, scaling: Scaling | None = None
) -> FrameSet:
    """From one frame or, for a model with several inputs, a dict of them."""
    if isinstance(source, Mapping):
        if set(source) == {recipe.input for recipe in recipes}:
            return [_frame_of(source[recipe.input], color, pipeline, scaling) for recipe in recipes]
    elif len(recipes) == 1:
        return [_frame_of(source, color, pipeline, scaling)]
    raise InputError(f"The model's inputs are {[one.input for one in recipes]}. Pass a dict with a frame for each.")


def _frame_of(source: Any, color: str, pipeline: Pipeline, scaling: Scaling | None) -> Frame:
    if isinstance(source, np.ndarray):
        if scaling and source.size and source.dtype.kind == "u" and source.itemsize == 2:
            source = scaling.to_bytes(source)
        return describe(source, color)
    pil = sys.modules.get("PIL.Image")
    if isinstance(source, str | os.PathLike) or (pil and isinstance(source, pil.Image)):
        from edgekit.media.images import read_image

        refuse_camera(source, "Read a camera with detector.watch().")
        return describe(read_image(source, scaling))
    return describe(pipeline.adopt(source), color)
