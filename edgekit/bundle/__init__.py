"""The bundle: the one thing that the compiler and the runtime share."""

from edgekit.bundle.head import Extras, Head, Level, Span
from edgekit.bundle.manifest import GraphVariant, Manifest, Precision
from edgekit.bundle.reader import Bundle, sha256, with_one_version
from edgekit.bundle.recipe import Placement, Recipe
from edgekit.bundle.spec import Map, ModelSpec, Origin, Scaling, TaskName, TensorInput
from edgekit.bundle.writer import cache_folder, publishing, write_bundle, write_file

__all__ = [
    "Bundle",
    "Extras",
    "GraphVariant",
    "Head",
    "Level",
    "Manifest",
    "Map",
    "ModelSpec",
    "Origin",
    "Placement",
    "Precision",
    "Recipe",
    "Scaling",
    "Span",
    "TaskName",
    "TensorInput",
    "cache_folder",
    "publishing",
    "sha256",
    "with_one_version",
    "write_bundle",
    "write_file",
]
